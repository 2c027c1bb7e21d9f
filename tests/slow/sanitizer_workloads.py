"""What runs under compute-sanitizer. To add a workload, write a function and name it in WORKLOADS.

A workload uses no framework. So every kernel in the process is ours, and each array is an allocation of its exact size,
where a framework's pool would hide an access just past the end. It copies no result to the host: initcheck does not
see the stores of TMA, and would take such a result for uninitialized.
"""

import sys

import ml_dtypes
import numpy as np

import cubind as cb
from tests.ops.attention.plans import run_directly
from tests.ops.paged_attention.cases import random_case
from tests.support.user_kernels import reversed_in_smem, scaled


def run(plan, *arrays):
    plan.run(*map(cb.DeviceArray.from_numpy, arrays))
    assert not {"jax", "torch"} & set(sys.modules)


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


def paged_attention():
    """Both schedules, with junk in the page table and the lists."""
    case = random_case([420, 200], lists=(2, 2, 6), padding=(2,), wild=True, sinks=True, q_len=3)
    for keywords in ({"config": {"splits": 4}}, {"config": {"splits": 0}}, {"backend": "portable"}):
        run(case.plan(**keywords), *case.arrays())


def experts(backend):
    x, w_in, w_out = (normal(shape, ml_dtypes.bfloat16) for shape in ((150, 144), (3, 256, 144), (3, 144, 128)))
    routing = np.arange(300, dtype=np.int32).reshape(150, 2) % 5 - 1, normal((150, 2))
    run(cb.moe.plan(x, w_in, w_out, *routing, backend=backend), x, w_in, w_out, *routing)


WORKLOADS = {
    "experts_tuned": lambda: experts("tuned"),
    "experts_portable": lambda: experts("portable"),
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
