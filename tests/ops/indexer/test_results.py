"""The indexer against its contract."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubind as cb
from tests.ops.indexer.cases import check_scores, check_top_k, random_case


@pytest.fixture(params=["tuned", "portable"])
def run(request, device):
    if device == "cpu":
        return {"backend": None, "move": np.asarray}
    return {"backend": request.param, "move": jnp.asarray}


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes(run, seed):
    rng = np.random.default_rng(seed)
    sizes = {"batch": (1, 2, 3), "q_len": (1, 3, 17, 70), "kv_len": (1, 63, 200, 900), "top_k": (1, 7, 64, 150)}
    sizes |= {"heads": (4, 9, 32, 64), "dim": (8, 72, 128, 128)}
    case = random_case(
        seed,
        **{name: int(rng.choice(values)) for name, values in sizes.items()},
        dtype=("bfloat16", "float16")[seed % 2],
        d_scale=10.0 ** -rng.integers(8),
    )
    check_top_k(case, **run)
    check_scores(case, **run)


def test_more_queries_than_a_chunk_and_more_keys_than_a_pass(run):
    check_top_k(random_case(0, batch=3, q_len=1500, kv_len=40, heads=2, dim=8, top_k=5), **run)
    check_top_k(random_case(0, batch=1, q_len=2, kv_len=20000, heads=4, dim=8, top_k=2048), **run)


def test_no_key_left_out_beats_a_chosen_one_on_real_numbers(run):
    rng, case = np.random.default_rng(0), random_case(0, batch=1, q_len=20, kv_len=3000, heads=64, dim=128, top_k=300)
    q, k, weights = (rng.standard_normal(x.shape).astype(x.dtype) for x in case.arrays)
    case = dataclasses.replace(case, q=q, k=k, weights=weights)
    indices = np.asarray(cb.index_top_k(*map(run["move"], case.arrays), 300, backend=run["backend"]))
    assert (np.diff(indices) > 0).all()
    scores = case.all_scores()
    assert (np.take_along_axis(scores, indices, -1).min(-1) > np.sort(scores)[..., -300] - 1e-3).all()


def test_equal_scores_go_to_the_earliest_keys_and_nan_ranks_first(run):
    case = random_case(1, kv_len=300)
    case.weights[:, 0], case.weights[:, 1] = 0, -0.0
    case.k[0, 70, 3] = np.nan
    case.starts[:], case.ends[:] = 5, 290
    assert_array_equal(case.best()[1, 0], np.arange(5, 25))
    assert (case.best()[0] == 70).any(-1).all()
    check_top_k(case, **run)


def test_nan_in_an_unlisted_key_reaches_no_result(run):
    case = random_case(2)
    case.indices[case.indices == 0] = 1
    case.k[:, 0] = np.nan
    check_scores(case, **run)


@pytest.mark.parametrize("empty", ["batch", "q_len", "kv_len", "top_k"])
def test_an_empty_axis(run, empty):
    case = random_case(0, **{empty: 0})
    check_top_k(case, **run)
    check_scores(case, **run)


def test_jax_differentiates_and_maps(device):
    case = random_case(3)

    @jax.jit
    @jax.vmap
    def results(q, k, weights, indices, d_scores):
        scores, pull = jax.vjp(functools.partial(cb.index_scores, indices=indices), q, k, weights)
        return scores, *pull(d_scores), cb.index_top_k(q, k, weights, case.top_k)

    *listed, best = (x[:, 0] for x in results(*(x[:, None] for x in (*case.arrays, case.indices, case.d_scores))))
    case.assert_listed(listed)
    case.starts[:], case.ends[:] = 0, case.k.shape[1]
    assert_array_equal(best, case.best())


def test_pytorch_differentiates_with_narrow_weights_and_wide_indices(device):
    torch = pytest.importorskip("torch")
    case = random_case(4, dtype="float16")
    leaves = [torch.tensor(x, device=device).half().requires_grad_() for x in case.arrays]
    scores = cb.index_scores(*leaves, torch.tensor(case.indices, device=device).long())
    gradients = torch.autograd.grad(scores, leaves, torch.tensor(case.d_scores, device=device))
    case.assert_listed([x.detach().cpu().numpy() for x in (scores, *gradients)])
    bounds = {name: torch.tensor(getattr(case, name), device=device).long() for name in ("starts", "ends")}
    assert_array_equal(cb.index_top_k(*leaves, case.top_k, **bounds).cpu(), case.best())


def specs(tokens, heads=64, dim=128):
    shapes = (1, tokens, heads, dim), (1, tokens, dim), (1, tokens, heads)
    return [cb.Spec(shape, dtype) for shape, dtype in zip(shapes, ("bfloat16", "bfloat16", "float32"), strict=True)]


def test_scratch_is_linear_in_the_tokens(for_hopper):
    plans = (cb.index_top_k.plan(*specs(tokens), 2048, backend="portable") for tokens in (65536, 131072))
    half, whole = (sum(plan._core.scratch_bytes()) for plan in plans)
    assert whole == 2 * half
    assert whole < 1.1 * 4 * 131072 * 2048


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, k, w: cb.index_top_k(q, k, w, -1), "top_k.*0 or more"),
        (lambda q, k, w: cb.index_top_k(q, k, w, None), "top_k is None"),
        (lambda q, k, w: cb.index_top_k(q, k[:, :, None], w, 3), r"\bk\b"),
        (lambda q, k, w: cb.index_top_k(q, k, w[..., :2], 3), "weights"),
        (lambda q, k, w: cb.index_scores(q, k, w, w), "indices"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(cb.InvalidArgument, match=message):
        call(*random_case(0).arrays)


def test_a_gpu_states_its_limits(for_hopper):
    with pytest.raises(cb.Unsupported, match="at most 64 heads"):
        cb.index_top_k.plan(*specs(100, heads=65), 5)
