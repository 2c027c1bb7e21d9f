"""Functions in the GPU kernels: every path against the CPU backend, and what ptxas makes of the usual ones."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from tests.ops.attention.cases import normal_case
from tests.ops.attention.functions.kernel_cases import PLAIN, RECIPES, check, check_case
from tests.ops.attention.plans import BACKWARD, FORWARD, plan_of
from tests.ops.attention.range_cases import varlen_case

PATHS = [
    ("tuned", "table", {"dim": 128, "causal": "bottom_right"}),
    ("tuned", "every_label", {"dim": 96, "batch": 2, "softcap": 5.0}),
    ("tuned", "undefined", {"dim": 64, "deterministic": True, "scale": -0.1}),
    ("tuned", "bias", {"dim": 64, "batch": 2, "kv_len": 197}),
    ("tuned", "t5", {"dim": 32, "batch": 3, "q_len": 49, "kv_len": 49}),
    ("tuned", "wide_bias", {"dim": 128, "heads": (1, 1), "deterministic": True, "kv_len": 152}),
    ("tuned", "token_mask", {"dim": 64, "batch": 2, "kv_len": 208, "segments": "pair"}),
    ("tuned", "dropout", {"dim": 128, "dtype": "float16", "causal": "top_left", "sinks": True}),
    ("tuned", "everything", {"dim": 192, "v_dim": 128, "q_len": 130}),
    ("tuned", "table", {"dim": 264, "v_dim": 136, "q_len": 70}),
    ("portable", "everything", {"dim": 64, "q_len": 130, "softcap": 30.0}),
    ("portable", "dropout", {"dim": 128, "deterministic": True}),
]
EMULATED_PATHS = [
    ("tuned", "buckets", {"dim": 64, "block_size": 64, "padding": (1,), "heads": (4, 2)}),
    ("tuned", "buckets", {"dim": 64, "kv_len": 200}),
    ("tuned", "low_rank", {"dim": 128}),
    ("tuned", "linear", {"dim": 128}),
    ("tuned", "long", {"dim": 128}),
    ("tuned", "neighbours", {"dim": 128, "heads": (4, 2), "kv_len": 256}),
    ("tuned", "prefix", {"dim": 64, "batch": 2, "q_len": 400, "kv_len": 384}),
    ("tuned", "bias", {"dim": 32, "batch": 2, "q_len": 300, "kv_len": 256}),
    ("tuned", "bias", {"dim": 64, "batch": 2, "block_size": 64, "kv_len": 203, "kv_lengths": True}),
    ("tuned", "token_mask", {"dim": 128, "kv_len": 128}),
    ("tuned", "dropout", {"dim": 264, "v_dim": 136, "q_len": 70}),
    ("portable", "table", {"dim": 256, "block_size": 64, "padding": (1,)}),
]


def each_path(paths):
    ids = [f"{backend}-{name}-{choices['dim']}" for backend, name, choices in paths]
    return pytest.mark.parametrize(("backend", "name", "choices"), paths, ids=ids)


def emulating(backend):
    return cb.emulate("sm_90a" if backend == "tuned" else "sm_80", sm_count=4)


@pytest.fixture(params=[pytest.param("card", marks=pytest.mark.gpu), pytest.param("emulator", marks=pytest.mark.long)])
def running(request):
    if request.param == "card":
        return lambda backend: contextlib.nullcontext()
    return emulating


@each_path(PATHS)
def test_a_path(running, backend, name, choices):
    with running(backend):
        check(name, backend=backend, **PLAIN | choices)


@pytest.mark.long
@each_path(EMULATED_PATHS)
def test_a_further_path(backend, name, choices):
    with emulating(backend):
        check(name, backend=backend, **PLAIN | choices)


@pytest.mark.parametrize("seed", range(3))
def test_random_options(running, seed):
    name = list(RECIPES)[np.random.default_rng(seed).integers(len(RECIPES) - 1)]
    with running("tuned"):
        check(name, seed, d_lse=False)


@pytest.mark.parametrize("name", ["alibi", "max_logit"])
def test_decoding_with_packed_heads_and_split_keys(running, name):
    choices = {"dim": 128, "heads": (6, 2), "q_len": 3, "kv_len": 2000, "causal": "bottom_right"}
    with running("tuned"):
        check(name, backward=False, config={"forward_splits": 3}, **PLAIN | choices)


def test_positions_count_within_each_sequence(running):
    with running("tuned"):
        check_case("table", varlen_case(1, 64, tokens=400, deterministic=False))


def test_each_entry_of_vmap_has_arrays_and_gradients_of_its_own(running):
    rng = np.random.default_rng(0)
    q, bias, table = (rng.standard_normal(s, np.float32) for s in [(2, 2, 128, 2, 64), (2, 1, 2, 128, 128), (2, 256)])

    def loss(q, bias, table):
        out = cb.attention(q, q, q, bias=bias, score_mod=lambda s, b, h, i, j: s + (b + 1) * table[i - j])
        return out.astype(np.float32)[..., 0].sum()

    def gradients(dtype):
        return jax.jit(jax.vmap(jax.grad(loss, (1, 2))))((q / 2).astype("bfloat16").astype(dtype), bias, table)

    with running("tuned"):
        got = gradients("bfloat16")
    with jax.default_device(jax.devices("cpu")[0]):
        for found, want in zip(got, gradients("float32"), strict=True):
            np.testing.assert_allclose(found, want, atol=0.02 * abs(want).max())


@pytest.mark.parametrize("hidden", [-1e9, -1e30])
def test_a_row_that_a_huge_bias_hides_stays_finite(running, hidden):
    case = normal_case("huge", (1, 128, 1, 64), (1, 384, 1, 64), dtype="float16")
    bias = np.where((np.arange(384) < 200) | (np.arange(128)[:, None] < 5), hidden, 0).astype(np.float32)[None, None]
    with running("tuned"):
        out, pull_back = jax.vjp(lambda *qkv: cb.attention(*qkv, bias=jnp.asarray(bias)), case.q, case.k, case.v)
        assert all(np.isfinite(x).all() for x in pull_back(case.d_out))
    np.testing.assert_allclose(out[0, :5, 0], np.tile(case.v[0, :, 0].mean(0), (5, 1)), atol=2e-3)


def backward_plan(arch, monkeypatch, operands, **attributes):
    monkeypatch.setenv("CUBIND_ARCH", arch)
    q = cb.Spec((2, 512, 4, 128), "bfloat16")
    saved = {"out": q, "lse": cb.Spec((2, 4, 512), "float32"), "d_out": q}
    return plan_of(
        BACKWARD,
        {"q": q, "k": q, "v": q, **operands, **saved},
        attributes,
        backend="tuned" if "90" in arch else "portable",
    )


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_a_gradient_that_is_summed_in_no_fixed_order_refuses_deterministic(monkeypatch, arch):
    with pytest.raises(cb.Unsupported, match="bias that is broadcast in no fixed order; pass deterministic=False"):
        backward_plan(
            arch, monkeypatch, {"bias": cb.Spec((1, 4, 512, 512), "float32")}, gradients=1, deterministic=True
        )


def test_a_learned_table_neither_spills_nor_serializes_and_is_summed_on_the_chip(monkeypatch):
    text = "v1;array float 2;score;head;query;key;sub 2 3;load 0 1 4;add 0 5"
    table = {"score_array0": cb.Spec((4, 1024), "float32")}
    plan = backward_plan("sm_90a", monkeypatch, table, score_mod=text, gradients=2)
    binary = dict(plan._core.binaries())["cubind::attention::backward_keys"]
    products = re.findall(r"HGMMA.*", sass := binary.sass)
    assert binary.resources.stack_bytes == 0
    assert sum("gsb0" in product for product in products) <= len(products) / 4
    # Two copies of the step, with three for their 32 scores each, and one at the end.
    assert len(re.findall(r"\bREDG?\.", sass)) == 7


def test_a_dense_bias_comes_through_shared_memory(monkeypatch):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    q = cb.Spec((2, 512, 4, 32), "bfloat16")
    plan = plan_of(FORWARD, {"q": q, "k": q, "v": q, "bias": cb.Spec((1, 4, 512, 512), "bfloat16")}, {})
    sass = dict(plan._core.binaries())["cubind::attention::forward"].sass
    assert "UTMALDG.3D" in sass and "LDG.E.U16" not in sass
