"""The stored forms that every later version must read. Run as a program, it writes those that are missing.

Never rewrite one: when a format changes, add a file. Write with the oldest supported JAX, since a newer one reads it.
"""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import cubind as cb
from meshes import make_mesh
from transform_ops import plans_in, shifted, weighted
from user_kernels import lower_for_gpu

GOLDEN = Path(__file__).parent / "transforms" / "golden"

PTX = """
.version 8.0
.target sm_90
.address_size 64
.visible .entry idle(.param .align 64 .b8 map[128], .param .align 8 .b8 fields[32], .param .f32 factor) { ret; }
"""


@cb.op(outputs=lambda x, total: (total, cb.Spec(3, "int8")), aliases={1: 0})
def every_feature(plan, x, total, out, flags):
    rows = x.shape[0]
    plan.require((rows % 2 == 0) | (rows < 2), "rows must be even")
    staged = plan.scratch(x.shape, x.dtype)
    plan.require_aligned(staged, 128)
    plan.fill(flags, -1)
    plan.copy(staged, x)
    plan.launch(
        cb.Module.from_ptx(PTX)["idle"],
        grid=(2 * cb.minimum(cb.ceil_div(rows, 8), plan.sm_count), 3),
        block=(32, 2, 2),
        cluster=2,
        smem_bytes=cb.maximum(rows - 1, 7) // 3,
        programmatic=True,
        args=(
            cb.TensorMap(staged, box=(8, 64), swizzle_bytes=128, l2_promotion_bytes=256, fill_nan=True),
            (cb.Pointer(out, 1), None, cb.Scalar(rows, "int32"), np.float64(0.25)),
            1.5,
        ),
    )


def make_plan():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 64"), jnp.bfloat16)
    return plans_in(lower_for_gpu(every_feature, x, jax.ShapeDtypeStruct((4,), jnp.float32)))[0]


def export(function, *inputs, platforms=None):
    allowed = [jax.export.DisabledSafetyCheck.custom_call(target) for target in cb.XLA_TARGETS]
    return jax.export.export(jax.jit(function), platforms=platforms, disabled_checks=allowed)(*inputs)


def symbolic(*shapes):
    scope = jax.export.SymbolicScope()
    return [jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), jnp.float32) for shape in shapes]


def users_program(w, x):
    return shifted(weighted(w, x))


def library_program(q, k, sinks):
    out = cb.attention(q, k, k, causal=True, scale=0.25, window=(5, None), layout="bhsd", sinks=sinks)
    return out, cb.mxfp8.dequantize(cb.mxfp8.quantize(q, format="e5m2"))


def export_sharded():
    sharding = jax.NamedSharding(make_mesh("auto", data=4, model=2), jax.P("data", "model"))
    q, k = (jax.ShapeDtypeStruct((4, heads, 9, 8), jnp.float32, sharding=sharding) for heads in (4, 2))
    return export(library_program, q, k, jax.ShapeDtypeStruct((4,), jnp.float32))


MAKERS = {
    "plan_v1.bin": make_plan,
    "gpu_v1.exported": lambda: export(users_program, *symbolic("n", "rows, n"), platforms=["cuda"]),
    "cpu_v1.exported": lambda: export(library_program, *symbolic("b, 4, n, 8", "b, 2, n, 8", "4")),
    "cpu_sharded_v1.exported": export_sharded,
}

if __name__ == "__main__":
    os.environ["CUBIND_ARCH"] = "sm_90a"
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    for name, make in MAKERS.items():
        if not (GOLDEN / name).exists():
            (GOLDEN / name).write_bytes(make().serialize())
