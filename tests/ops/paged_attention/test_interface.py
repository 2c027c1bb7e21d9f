"""Paged attention's errors, and its use from JAX and PyTorch."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import cubind as cb
from cubind import _core
from tests.ops.paged_attention.cases import Case, random_case


def floats(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def integers(*shape):
    return np.zeros(shape, np.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": floats(2, 4, 8)}, r"q is float32\[2, 4, 8\]; it must be \[batch, q_len, heads, dim\]"),
        ({"q": floats(2, 1, 3, 8)}, r"multiple of kv_heads; .*\[pages, page_size, kv_heads, dim\]"),
        ({"q": floats(2, 1, 4, 16)}, "q has dim=16 but k_pages has dim=8"),
        ({"k_pages": floats(80, 2, 8)}, r"k_pages is .*must be \[pages, page_size, kv_heads, dim\]"),
        ({"v_pages": floats(4, 16, 2, 8)}, "k_pages has pages=5 but v_pages has pages=4"),
        (
            {"v_pages": floats(5, 16, 2, 8, dtype=np.float16)},
            "v_pages is float16.*cast it to float32, the type of k_pages",
        ),
        (dict.fromkeys(["k_pages", "v_pages"], floats(5, 16, 2, 8, dtype=np.float16)), "pass pages of q's type, or of"),
        ({"k_scales": floats(2)}, "k_scales is for pages of float8_e4m3fn, but k_pages is float32"),
        ({"v_pages": None}, "v_pages is None; pass it, or pass v_dim"),
        ({"v_pages": None, "v_dim": 9}, "v_dim must be at most dim"),
        ({"v_dim": 4}, "v_dim must be the last axis of v_pages"),
        ({"q_offsets": integers(3)}, r"q is float32\[2, 1, 4, 8\]; it must be \[q_len, heads, dim\]"),
        ({"q": floats(7, 4, 8), "q_offsets": integers(2)}, r"q_offsets must have batch \+ 1 entries"),
        (dict.fromkeys(["k_pages", "v_pages"], floats(5, 0, 2, 8)), "page_size must be at least 1"),
        ({"page_table": floats(2, 3, dtype=np.float32)}, "page_table is float32.*; cast it to int32"),
        ({"page_table": integers(1, 3)}, "q has batch=2 but page_table has batch=1"),
        ({"page_table": integers(2, 2**25)}, r"max_pages x page_size must be below 2\^29"),
        ({"kv_lengths": integers(3)}, "q has batch=2 but kv_lengths has batch=3"),
        ({"kv_lengths": None}, "kv_lengths"),
        ({"mask": integers(2, 2)}, "mask is a numpy.ndarray; pass a cubind.BlockMask"),
        ({"mask": cb.BlockMask(integers(2, 2, 3, 1), integers(2, 2, 3))}, "the mask must have one query block"),
        ({"mask": cb.BlockMask(integers(2, 3, 1, 1), integers(2, 3, 1))}, "must be 1, kv_heads or heads"),
        ({"mask": cb.BlockMask(integers(1, 1, 1, 1), integers(1, 1, 1), 64, integers(2))}, "of kv_block_sizes must"),
        ({"sinks": floats(2)}, "q has heads=4 but sinks has heads=2"),
        ({"window": 5}, r"window is 5; pass \(left, right\)"),
        ({"window": (-1, 0)}, "window_left is -1"),
        ({"softcap": 0.0}, "softcap is 0"),
        ({"return_lse": "yes"}, "return_lse"),
        ({"config": {"splits": 3}}, "splits to 3; pass one of 0, 1, 2, 4"),
    ],
)
def test_bad_input_is_named(changes, message):
    good = {"q": floats(2, 1, 4, 8), "k_pages": floats(5, 16, 2, 8), "v_pages": floats(5, 16, 2, 8)}
    good |= {"page_table": integers(2, 3), "kv_lengths": integers(2)}
    with pytest.raises(cb.InvalidArgument, match=f"^paged_attention.*{message}"):
        cb.paged_attention(**good | changes)


def test_there_is_no_gradient():
    q, *rest = random_case([20], dim=8, dtype=np.float32).arguments()
    with pytest.raises(cb.Unsupported, match=r"no gradient; train with cubind\.attention"):
        jax.grad(lambda q: cb.paged_attention(q, *rest).sum())(q)


def with_lse(*arguments, sinks=None, **keywords):
    return cb.paged_attention(*arguments, sinks=sinks, return_lse=True, **keywords)


def steps():
    """Of one shape, but with other lengths, pages and selections."""
    for seed, lengths in enumerate([[500, 290], [0, 512], [64, 65]]):
        yield random_case(lengths, max_pages=32, lists=(2, 2, 5), seed=seed, wild=seed == 1)


@pytest.mark.parametrize("splits", [4, 0])
def test_one_program_serves_new_lengths_and_selections(device, splits):
    first = next(steps())
    program = jax.jit(lambda *given: with_lse(*given, config={"splits": splits})).lower(*first.arguments()).compile()
    before = _core.cache_stats()["compilations"]
    for case in steps():
        case.assert_accurate(program(*case.arguments()))
    assert _core.cache_stats()["compilations"] == before


@pytest.mark.parametrize("config", [{"splits": 4}, {"splits": 0}, None], ids=["cluster", "stream-k", "portable"])
def test_pytorch_replays_a_graph_while_lengths_and_selections_change(device, config, capture):
    """On the CPU, the calls are eager. The second takes its queries from the first, so it must wait for it."""
    torch = pytest.importorskip("torch")

    def tensor(array):
        if array.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
        return torch.from_numpy(array).to(device)

    def array(tensor):
        return tensor.float().cpu().numpy().astype(str(tensor.dtype).removeprefix("torch."))

    tensors = [tensor(x) for x in next(steps()).arrays()]
    backend = "portable" if config is None and device == "cuda" else None

    def step():
        rest = *tensors[1:5], cb.BlockMask(*tensors[5:], 64)
        first = with_lse(tensors[0], *rest, config=config, backend=backend)
        return first, with_lse(first[0], *rest, config=config, backend=backend)

    if device == "cuda":
        with capture(graph := torch.cuda.CUDAGraph()):
            results = step()
    for case in steps():
        for target, values in zip(tensors, case.arrays(), strict=True):
            target.copy_(tensor(values))
        if device == "cuda":
            graph.replay()
        for out, lse in results if device == "cuda" else step():
            case.assert_accurate((array(out), array(lse)))
            case.q = array(out)


@pytest.mark.parametrize("backend", ["tuned", "portable"])
def test_vmap_twice_reads_what_it_does_not_map_in_place(device, backend):
    """The outer axis is over caches, with their queries and sinks, and the inner one over sequences and lists."""
    rng = np.random.default_rng(0)
    outer = [[rng.normal(size=shape) for shape in [(2, 2, 4, 128), *[(9, 16, 2, 128)] * 2, (4,)]] for _ in range(2)]
    outer = [(*(x.astype(jnp.bfloat16) for x in arrays[:3]), arrays[3].astype(np.float32)) for arrays in outer]
    inner = [random_case([60, 45 + seed], max_pages=4, lists=(1, 2, 2), padding=(), seed=seed) for seed in range(3)]
    inner = [(case.page_table, case.kv_lengths, case.mask) for case in inner]

    def attend(cache, sequences):
        return with_lse(*cache[:3], *sequences, sinks=cache[3], backend=backend if device == "cuda" else None)

    mapped = jax.jit(jax.vmap(jax.vmap(attend, (None, 0)), (0, None)))
    stacked = [jax.tree.map(lambda *arrays: np.stack(arrays), *entries) for entries in (outer, inner)]
    program = mapped.lower(*stacked).compile()
    assert program.as_text().count("custom_call_target=") == 1
    assert "[2,3,9,16,2,128]" not in program.as_text()
    out, lse = jax.device_get(program(*stacked))
    for i, j in np.ndindex(2, 3):
        Case(*outer[i][:3], *inner[j], outer[i][3]).assert_accurate((out[i, j], lse[i, j]))


@pytest.mark.huge
def test_pages_beyond_2_to_the_31_elements(device):
    small = random_case([100], heads=(2, 2), page_size=128, max_pages=1)
    small.k_pages = small.v_pages
    shape = (2**31 // small.k_pages[0].size + 2, *small.k_pages.shape[1:])
    if device == "cpu":
        pages = np.zeros(shape, np.uint16).view(small.q.dtype)  # Never touched, so never backed.
        pages[-2:] = small.k_pages
    else:
        pages = jax.jit(lambda last: jnp.zeros(shape, last.dtype).at[-2:].set(last))(small.k_pages)
    small.assert_accurate(with_lse(small.q, pages, pages, small.page_table + shape[0] - 2, small.kv_lengths))
