"""What runs under compute-sanitizer. To add a workload, write a function and name it in WORKLOADS.

A workload uses no framework. So every kernel in the process is ours, and each array is an allocation of its exact size,
where a framework's pool would hide an access just past the end. It copies no result to the host: initcheck does not
see the stores of TMA, and would take such a result for uninitialized.
"""

import contextlib
import os
import sys
from unittest import mock

import ml_dtypes
import numpy as np

import cubind as cb
from cubind._adapters import frameworks
from cubind._base.spec import spec_of
from cubind._calls.watching import Watcher
from cubind._op.library import LibraryOp
from cubind._ops.fp8.casts import transposed
from cubind._ops.fp8.linear import activation_gradient
from tests.ops.attention.functions.lists import check_documents
from tests.ops.attention.plans import run_directly
from tests.ops.indexer import cases as indexer_cases
from tests.ops.merge_attention.checks import check_merge
from tests.ops.paged_attention.cases import JUNK, MLA, check_write, random_case
from tests.support.user_kernels import reversed_in_smem, scaled


def run(plan, *arrays):
    plan.run(*map(cb.DeviceArray.from_numpy, arrays))
    assert not {"jax", "torch"} & set(sys.modules)


@contextlib.contextmanager
def on_card(backend):
    """Meanwhile each op on NumPy arrays also runs its Plan. The results that it gives are the CPU's."""

    def run_both(run_on_cpu, invocation, arrays):
        run(cb.Plan(invocation.choose(list(map(spec_of, arrays))).plan), *arrays)
        return run_on_cpu(invocation.on_cpu(), arrays)

    with mock.patch.dict(os.environ, CUBIND_BACKEND=backend), frameworks.watched(Watcher(run_both)):
        yield


def normal(shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def user_kernels():
    x = normal(15001)
    run(scaled.plan(x, factor=2.0), x)
    run(reversed_in_smem.plan(x), x)


def mxfp8(backend):
    cases = [
        ((256, 512), ml_dtypes.bfloat16, {"direction": "both"}),
        ((2, 131, 264), ml_dtypes.bfloat16, {"direction": "both", "scale_layout": "swizzled", "block_2d": True}),
        ((67, 101), np.float16, {"direction": "rowwise", "scale_layout": "padded"}),
        ((3, 33, 70), np.float32, {"direction": "colwise"}),
    ]
    for shape, dtype, options in cases:
        x = normal(shape, dtype)
        run(cb.mxfp8.quantize.plan(x, backend=backend, **options), x)
        results = cb.mxfp8.quantize(x, **options)
        for q in results if isinstance(results, tuple) else [results]:
            run(cb.mxfp8.dequantize.plan(q, dtype, backend=backend), q.data, q.scales)


def mxfp8_products(backend):
    for (m, n, k), direction in [((144, 272, 160), "rowwise"), ((131, 70, 75), "colwise"), ((3, 200, 1056), "rowwise")]:
        x, w = (normal((lines, k) if direction == "rowwise" else (k, lines)) for lines in (m, n))
        a, b = cb.mxfp8.quantize(x, direction), cb.mxfp8.quantize(w, direction, scale_layout="swizzled")
        run(cb.mxfp8.matmul.plan(a, b, backend=backend), a.data, a.scales, b.data, b.scales)
    config = {"splits": 2, "stages": 2, "warpgroups": 3} if backend == "tuned" else None
    a, b = (cb.mxfp8.quantize(normal((lines, 7456))) for lines in (3, 201))
    run(cb.mxfp8.matmul.plan(a, b, backend=backend, config=config), a.data, a.scales, b.data, b.scales)
    x, w, table = (normal(shape, ml_dtypes.bfloat16) for shape in ((150, 136), (192, 136), (150, 64)))
    run(cb.mxfp8.mla_q_projection.plan(x, w, table, table, backend=backend), x, w, table, table)
    q = cb.mxfp8.quantize(w)
    run(cb.mxfp8.mla_q_projection.plan(x, q, table, table, backend=backend), x, q.data, q.scales, table, table)


def fused_casts(backend):
    def both_ways(cast, *arrays, sizes=None, **options):
        plan = cast.plan(*arrays, direction="both", group_sizes=sizes, backend=backend, **options)
        run(plan, *arrays, *([] if sizes is None else [sizes]))

    x, g = normal((70, 704), ml_dtypes.bfloat16), normal((70, 352), ml_dtypes.bfloat16)
    sizes = np.array([33, -1, 2**31 - 1], np.int32)
    both_ways(cb.mxfp8.quantize, normal((37, 202), np.float16), activation="gelu", gated=True)
    both_ways(cb.mxfp8.quantize_gradient, g, x, sizes=sizes, activation="silu", gated=True, return_dbias=True)
    both_ways(cb.mxfp8.quantize_norm, x, normal(704), normal(704), kind="layer", scale_layout="swizzled")
    whole_tiles, many = normal((70, 768), ml_dtypes.bfloat16), np.arange(-1, 39, dtype=np.int32) % 4
    both_ways(cb.mxfp8.quantize_norm, whole_tiles, normal(768), normal(768), sizes=many, kind="layer")
    for shape in (32, 5120), (37, 4512):  # A thread block takes two tiles of these.
        row = normal(shape[1])
        both_ways(cb.mxfp8.quantize_norm, normal(shape, ml_dtypes.bfloat16), row, row, kind="layer")


def fp8_casts():
    x, g = normal((144, 272), "bfloat16"), normal((144, 136), "bfloat16")
    for wide in x, normal((131, 70)):
        tiles = cb.fp8.quantize(wide, block_2d=True)
        cb.fp8.dequantize(transposed(tiles, None))
        cb.fp8.from_mxfp8(cb.fp8.to_mxfp8(tiles))
    cb.fp8.quantize_norm(x, normal(272), direction="both")
    cb.fp8.quantize_gradient(g, x, activation="silu", gated=True, direction="both", return_dbias=True)
    activation_gradient(g, x, "silu", True, None)


def fp8_products():
    """Large and skinny, with either kind of block, and the layers that cast their few rows themselves."""
    for m, n, k, block_2d in (300, 264, 400, True), (160, 261, 300, False), (13, 200, 1552, True):
        cb.fp8.matmul(cb.fp8.quantize(normal((m, k))), cb.fp8.quantize(normal((n, k)), block_2d=block_2d))
    for module, k in (cb.fp8, 1552), (cb.fp8, 301), (cb.mxfp8, 1032):
        module.linear(normal((3, k), "bfloat16"), module.quantize(normal((131, k))))


def attention(block_size, dim, config=None, **options):
    """Ragged lengths, every rule, lists full of junk, and a column that is long enough to be split."""
    q_len, kv_len = 700, 200
    q, kv = normal((2, q_len, 4, dim), ml_dtypes.bfloat16), normal((2, kv_len, 1, dim), ml_dtypes.bfloat16)
    if block_size is None:
        run_directly(q, kv, kv, causal="top_left", config=config, **options)
        return
    q_blocks, kv_blocks = -(-q_len // block_size), -(-kv_len // block_size)
    indices = np.tile(np.array([0, -1, kv_blocks - 1, kv_blocks, 2**31 - 1, 1], np.int32), (2, 1, q_blocks, 1))
    counts = np.resize(np.array([6, 2**31 - 1, -1, 3, 6], np.int32), (2, 1, q_blocks))
    sizes = np.resize(np.array([2**31 - 1, 50, -5], np.int32), kv_blocks)
    rules = {
        "kv_lengths": np.array([kv_len + 9, 130], np.int32),
        "segment_ids": tuple(np.tile(np.arange(length, dtype=np.int32) % 3, (2, 1)) for length in (q_len, kv_len)),
        "sinks": normal(4),
    }
    run_directly(q, kv, kv, cb.BlockMask(indices, counts, block_size, sizes), config, **rules, **options)


def attention_of_sequences(backend):
    q, kv = normal((400, 2, 64), "bfloat16"), normal((400, 1, 64), "bfloat16")
    offsets = np.array([3, 130, -1, 131, 390, 2**31 - 1], np.int32)
    run_directly(q, kv, kv, backend=backend, q_offsets=offsets, causal="top_left", window=(64, 0))


def attention_with_functions(backend):
    """A learned table that is too short, a learned bias with rows that are not aligned, and dropout."""
    q, kv = normal((2, 150, 2, 128), "bfloat16"), normal((2, 197, 1, 128), "bfloat16")
    arrays = {"score_array0": normal((2, 90)), "bias": normal((1, 2, 150, 197), "bfloat16"), "seed": np.array(7, "i4")}
    table = "v1;array float 2;score;head;query;key;sub 2 3;load 0 1 4;add 0 5"
    run_directly(q, kv, kv, backend=backend, score_mod=table, dropout=0.2, gradients=3, **arrays)


def gathered(heads, dims, top_k, block_size=1, q_len=5, config=None):
    """With junk in the lists. Where v is wider than 128, it is part of k."""
    q, k = normal((1, q_len, heads, dims[0]), "bfloat16"), normal((1, 200, 1, dims[0]), "bfloat16")
    v = normal((1, 200, 1, dims[1]), "bfloat16") if dims[1] <= 128 else None
    indices = np.random.default_rng(0).choice([*range(200 // block_size + 2), *JUNK], (1, q_len, 1, top_k))
    operands = {"q": q, "k": k, "v": v, "indices": indices.astype(np.int32), "sinks": normal(heads)}
    options = {"block_size": block_size, "v_dim": dims[1] if v is None else None}
    out, lse, _ = cb.gather_attention(**operands, **options, return_lse=True, return_weights=True, config=config)
    LibraryOp("gather_attention.backward")(operands | {"out": out, "lse": lse, "d_out": out}, options, None, config)


def small_ops():
    case = indexer_cases.random_case(0, heads=50, dim=128, kv_len=700)
    indexer_cases.check_top_k(case)
    indexer_cases.check_scores(case)
    check_merge(None)
    check_write(None, fp8=True)
    check_write(None, dim=5)
    check_documents()


def serving():
    """A mixed batch, prompts in small fp8 pages, and MLA."""
    for choices in (
        {"lengths": [700, 70, 140, 9], "q_len": [30, 1, 50, 3], "heads": (3, 1)},
        {"lengths": [300, 90], "q_len": 100, "fp8": True, "dim": 64, "page_size": 3},
        {"lengths": [400, 70], "heads": (70, 1), **MLA},
    ):
        random_case(sinks=True, wild=True, seed=3, **choices).call()


def paged_attention():
    """Both schedules, with junk in the page table and the lists."""
    case = random_case([420, 200], lists=(2, 2, 6), padding=(2,), wild=True, sinks=True, q_len=3)
    for keywords in ({"config": {"splits": 4}}, {"config": {"splits": 0}}, {"backend": "portable"}):
        run(case.plan(**keywords), *case.arrays())


def experts():
    x, w_in, w_out = (normal(shape, ml_dtypes.bfloat16) for shape in ((150, 144), (3, 256, 144), (3, 144, 128)))
    routing = {"experts": np.arange(300, dtype=np.int32).reshape(150, 2) % 5 - 1, "weights": normal((150, 2))}
    operands = {"x": x, "w_in": w_in, "w_out": w_out, **routing}
    cb.moe(**operands, format="e4m3")
    y, hidden = LibraryOp("moe")(operands, {"activation": "silu", "return_hidden": True})
    wanted = {"activation": "silu", "d_w_in": "bfloat16", "d_w_out": "float32"}
    LibraryOp("moe.backward")(operands | {"hidden": hidden, "d_y": y}, wanted)


def groups():
    x, w = normal((300, 80), "bfloat16"), normal((5, 72, 80), "bfloat16")
    sizes = np.array([1, 0, 127, -3, 129], np.int32)
    for format in (None, "e4m3"):
        operands = {"d_y": cb.grouped_linear(x, w, sizes, format), "x": x, "group_sizes": sizes}
        LibraryOp("grouped.outer")(operands, {"dtype": "bfloat16", "fp8": format and True})


def on_each_backend(*workloads):
    return {
        f"{workload.__name__}_{backend}": on_card(backend)(workload)
        for workload in workloads
        for backend in ("tuned", "portable")
    }


WORKLOADS = {
    **on_each_backend(fp8_casts, fp8_products, experts, groups, serving, small_ops),
    "gathered_latent": on_card("tuned")(lambda: gathered(64, (576, 512), 300)),
    "gathered_inverted": on_card("tuned")(lambda: gathered(16, (192, 128), 2, 64, 70, {"kernels": 2})),
    "gathered_plain": on_card("tuned")(lambda: gathered(20, (72, 40), 30, 3, config={"splits": 2})),
    "sequences_tuned": lambda: attention_of_sequences("tuned"),
    "sequences_portable": lambda: attention_of_sequences("portable"),
    "attention_with_functions": lambda: [attention_with_functions(backend) for backend in ("tuned", "portable")],
    "paged_attention": paged_attention,
    "attention_128": lambda: attention(128, 128),
    "attention_64": lambda: attention(64, 128),
    "attention_dense": lambda: attention(None, 64),
    "attention_other_dims": lambda: [attention(128, 72), attention(128, 256, backward=False)],
    "attention_portable": lambda: attention(128, 96, backend="portable"),
    "attention_portable_64": lambda: [attention(64, 64, backend="portable", deterministic=d) for d in (False, True)],
    "user_kernels": user_kernels,
    "mxfp8_tuned": lambda: mxfp8("tuned"),
    "mxfp8_portable": lambda: mxfp8("portable"),
    "mxfp8_products_tuned": lambda: mxfp8_products("tuned"),
    "mxfp8_products_portable": lambda: mxfp8_products("portable"),
    "fused_casts": lambda: [fused_casts(backend) for backend in ("tuned", "portable")],
}

_FAULTS = r"""
__global__ void memcheck(const float* x, float* scratch, float* out) { out[threadIdx.x] = x[threadIdx.x + 1]; }

__global__ void racecheck(const float* x, float* scratch, float* out) {
  __shared__ volatile float staged[100];
  staged[threadIdx.x] = x[threadIdx.x];
  out[threadIdx.x] = staged[99 - threadIdx.x];
}

__global__ void initcheck(const float* x, float* scratch, float* out) { out[threadIdx.x] = scratch[threadIdx.x]; }

__global__ void synccheck(const float* x, float* scratch, float* out) {
  if (threadIdx.x < 48) __syncthreads();
  if (threadIdx.x <= 16) __syncwarp(0xFFFF);
  out[threadIdx.x] = x[threadIdx.x];
}"""


def planted_fault(tool):
    # The optimizer may drop a barrier that orders nothing.
    kernels = cb.Module(_FAULTS, options=["-G"] if tool == "synccheck" else [])

    @cb.op(outputs=lambda x: x)
    def faulty(plan, x, out):
        plan.launch(kernels[tool], grid=1, block=x.size, args=(x, plan.scratch(x.size, "float32"), out))

    x = normal(100)
    run(faulty.plan(x), x)
