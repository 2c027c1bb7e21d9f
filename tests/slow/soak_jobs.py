"""The calls that the soak repeats, each with two sets of inputs and the results that the CPU gives for them."""

import dataclasses
from collections.abc import Callable

import numpy as np

import cubind as cb
from cubind._adapters.frameworks import adapter_of, to_host
from cubind._base.arrays import arrays_in
from tests.ops.experts.checks import moe_operands
from tests.ops.indexer import cases as indexer_cases
from tests.ops.paged_attention import cases as paged_cases
from tests.support.transform_ops import shifted, weighted, whole_numbers
from tests.support.user_kernels import SOURCE


@dataclasses.dataclass
class Job:
    name: str
    function: Callable
    """One op. It takes its Plan's inputs and gives all its Plan's outputs, in their order."""
    inputs: list
    tolerance: float = 0
    """As a share of a result's largest magnitude."""
    has_gradient: bool = False

    def __post_init__(self):
        self.expected = [arrays_in(self.function(*arrays)) for arrays in self.inputs]

    def check(self, where, variant, results):
        assert_close(f"{self.name} {where}", arrays_in(results), self.expected[variant], self.tolerance)


def assert_close(where, results, expected, tolerance):
    for at, (result, want) in enumerate(zip(results, expected, strict=True)):
        got = to_host(result)
        assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{where}: result {at}"
        if got.tobytes() != want.tobytes():
            got, want = got.astype(np.float32), want.astype(np.float32)
            limit = tolerance * abs(want).max()
            np.testing.assert_allclose(got, want, rtol=0, atol=limit, err_msg=f"{where}: result {at}")


def remade(x):
    """Calls an op that is made for this call, and that only the garbage collector can free."""
    module = cb.Module(SOURCE)

    @cb.op(outputs=lambda x: x, reference=lambda x: x + 1)
    def add_one(plan, x, out):
        plan.launch(module["add_one"], grid=cb.ceil_div(x.size, 128), block=128, args=(x, out, x.size))

    cycle = [add_one, module]
    cycle.append(cycle)
    return add_one(x)


def whole(*shapes, dtype="float32"):
    return [[x.astype(dtype) for x in whole_numbers(*shapes, seed=seed)] for seed in range(2)]


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [[rng.standard_normal(shape).astype("bfloat16") for shape in shapes] for _ in range(2)]


def beside(inputs, *arrays):
    return [[*first, *arrays] for first in inputs]


def basic_jobs():
    def factors(m, n, k):
        pairs = ([cb.mxfp8.quantize(x) for x in pair] for pair in whole((m, k), (n, k)))
        return [[a.data, a.scales, b.data, b.scales] for a, b in pairs]

    def product(*arrays):
        return cb.mxfp8.matmul(cb.mxfp8.Mxfp8(*arrays[:2]), cb.mxfp8.Mxfp8(*arrays[2:]), "float32")

    def gated(x):
        return cb.mxfp8.quantize(x, activation="relu", gated=True)

    def attention(q, k, v):
        return cb.attention(q, k, v, causal=True, return_lse=True)

    qkv = normal(*((1, 300, heads, 64) for heads in (2, 1, 1)))
    paged = [paged_cases.random_case([300, 70], seed=seed).arrays() for seed in range(2)]
    return [
        Job("remade", remade, whole((1 << 18,))),
        Job("weighted", weighted, whole((256,), (64, 256)), has_gradient=True),
        Job("shifted", shifted, whole((1024, 256)), has_gradient=True),
        Job("quantize", lambda x: cb.mxfp8.quantize(x, "both"), whole((256, 512), dtype="bfloat16")),
        Job("gated", gated, whole((70, 704), dtype="bfloat16")),
        Job("skinny product", product, factors(8, 256, 512)),
        Job("large product", product, factors(300, 256, 128)),
        Job("attention", attention, qkv, tolerance=0.03, has_gradient=True),
        Job("paged", lambda *arrays: cb.paged_attention(*arrays, return_lse=True), paged, tolerance=0.03),
    ]


def layer_jobs():
    def factors(m, n, k):
        pairs = ((cb.fp8.quantize(a), cb.fp8.quantize(b, block_2d=True)) for a, b in whole((m, k), (n, k)))
        return [[a.data, a.scales, b.data, b.scales] for a, b in pairs]

    def product(*arrays):
        return cb.fp8.matmul(cb.fp8.Fp8(*arrays[:2]), cb.fp8.Fp8(*arrays[2:], True), "float32")

    def decode(x, *weights):
        return cb.fp8.linear(x, cb.fp8.Fp8(*weights, True))

    tokens = beside(whole((8, 512), dtype="bfloat16"), *factors(8, 256, 512)[0][2:])
    groups = beside(normal((300, 80), (4, 72, 80)), np.array([1, 0, 127, 129], np.int32))
    routed = (moe_operands(150, 144, 128, 3, 2, seed=seed) for seed in range(2))
    routed = [[*arrays, np.nan_to_num(weights)] for *arrays, weights, _ in routed]
    return [
        Job("fp8 cast", lambda x: cb.fp8.quantize(x, "both"), whole((256, 512), dtype="bfloat16")),
        Job("fp8 product", product, factors(300, 256, 256), tolerance=0.01),
        Job("fp8 decoding", decode, tokens, tolerance=0.01),
        Job("groups", cb.grouped_linear, groups, tolerance=0.01, has_gradient=True),
        Job("experts", cb.moe, routed, tolerance=0.03, has_gradient=True),
    ]


def attention_jobs():
    def sequences(q, k, v, offsets):
        return cb.attention(q, k, v, q_offsets=offsets, causal=True, return_lse=True)

    def biased(q, k, v, bias, seed):
        def alibi(score, b, h, i, j):
            return score - 0.01 * abs(i - j)

        return cb.attention(q, k, v, bias=bias, dropout=0.2, seed=seed, score_mod=alibi, return_lse=True)

    def gathered(*arrays):
        return cb.gather_attention(*arrays, return_lse=True)

    def mixed(*arrays):
        return cb.paged_attention(*arrays[:5], q_offsets=arrays[5], k_scales=arrays[6], v_scales=arrays[7])

    def latent(q, pages, *tables):
        return cb.paged_attention(q, pages, None, *tables, v_dim=512)

    def write(pages, *others):
        return cb.write_pages(adapter_of(pages).copy(pages), *others)

    def paged(**choices):
        return [paged_cases.random_case([300, 70], seed=seed, **choices).arrays() for seed in range(2)]

    qkv = [(1, 150, heads, 64) for heads in (2, 1, 1)]
    varlen = beside(normal(*(shape[1:] for shape in qkv)), np.array([0, 70, 70, 150], np.int32))
    lists = np.random.default_rng(0).integers(-1, 150, (1, 150, 1, 40), np.int32)
    indexed = [indexer_cases.random_case(seed, heads=64, dim=128) for seed in range(2)]
    listed = [[*case.arrays, case.indices % 150] for case in indexed]
    parts = [[outs, lses.astype(np.float32)] for outs, lses in normal((3, 2, 50, 4, 64), (3, 2, 4, 50))]
    trained = {"tolerance": 0.03, "has_gradient": True}
    return [
        Job("sequences", sequences, varlen, **trained),
        Job("biased", biased, beside(normal(*qkv, (1, 2, 150, 150)), np.array(7, np.int32)), **trained),
        Job("gathered", gathered, beside(normal(*qkv), lists), **trained),
        Job("top k", lambda *arrays: cb.index_top_k(*arrays, 20), [list(case.arrays) for case in indexed]),
        Job("index scores", cb.index_scores, listed, **trained),
        Job("merge", cb.merge_attention, parts, **trained),
        Job("mixed batch", mixed, paged(q_len=[100, 1], fp8=True), tolerance=0.03),
        Job("latent", latent, paged(heads=(64, 1), **paged_cases.MLA), tolerance=0.03),
        Job("write", write, [list(paged_cases.random_write(fp8=True, seed=seed)) for seed in range(2)]),
    ]
