"""What runs under compute-sanitizer. To add a workload, write a function and name it in WORKLOADS.

A workload uses no framework. So every kernel in the process is ours, and each array is an allocation of its exact size,
where a framework's pool would hide an access just past the end.
"""

import sys

import ml_dtypes
import numpy as np

import cubind as cb
from user_kernels import reversed_in_smem, scaled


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


WORKLOADS = {
    "user_kernels": user_kernels,
    "mxfp8_tuned": lambda: mxfp8("tuned"),
    "mxfp8_portable": lambda: mxfp8("portable"),
}

_FAULTS = cb.Module(r"""
__global__ void memcheck(const float* x, float* out) { out[threadIdx.x] = x[threadIdx.x + 1]; }

__global__ void racecheck(const float* x, float* out) {
  __shared__ volatile float staged[100];
  staged[threadIdx.x] = x[threadIdx.x];
  out[threadIdx.x] = staged[99 - threadIdx.x];
}""")


def planted_fault(tool):
    @cb.op(outputs=lambda x: x)
    def faulty(plan, x, out):
        plan.launch(_FAULTS[tool], grid=1, block=x.size, args=(x, out))

    x = normal(100)
    run(faulty.plan(x), x)
