"""The stored forms that every later version must read. Run as a program, it writes those that are missing.

Never rewrite one: when a format changes, add a file. Write with the oldest supported JAX, since a newer one reads it.
"""

import os
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

import cubind as cb
from cubind import _core
from cubind._adapters.jax.watching import calls_of
from tests.promises import golden_calls_0_2
from tests.support.meshes import make_mesh
from tests.support.transform_ops import plans_in, shifted, weighted, whole_numbers
from tests.support.user_kernels import lower_for_gpu

GOLDEN = Path(__file__).with_name("golden")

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


DTYPES = (
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16", "bfloat16"),
    *("float32", "float64", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),
)


@cb.op(outputs=lambda x: x)
def other_steps(plan, x, out):
    """What `every_feature` lacks: each dtype and width of fill, a cubin that is used twice, strides, and host code."""
    buffers = {dtype: plan.scratch(2, dtype) for dtype in DTYPES}
    plan.fill(buffers["float16"], 1.5)
    plan.fill(buffers["float32"], -2.5)
    module = cb.Module("struct alignas(64) Map { char b[128]; };\n__global__ void idle(Map map, long long n) {}")
    rows = cb.TensorMap(cb.Pointer(x, 4), box=(2, 4), shape=(4, 8), strides=(16,))
    plan.launch(module["idle"], grid=1, block=32, args=(rows, plan.sm_count + 2**40))
    plan.launch(module["idle"], grid=1, block=32, args=(rows, -(plan.sm_count % 3)))
    _core.add_host_call(plan._plan, "launcher", plan.arch, b"stands for a library", [0, 1], [7, plan.sm_count])


@cb.op(outputs=lambda x: x)
def host_calls(plan, x, out):
    _core.add_host_call(plan._plan, "launcher", plan.arch, b"stands for a library", [1], [0.25, plan.sm_count])
    module = cb.Module(
        "struct Pair { int n; double factor; };\nvoid idle(float*, cudaStream_t, Pair) {}", options="--cudart=shared"
    )
    plan.call(module["idle"], args=(cb.Pointer(out, 1), (plan.sm_count, 1.5)))


@cb.op(outputs=lambda x: x)
def waited_for(plan, x, out):
    """Its launcher waits for the stream, so XLA must not record it."""
    module = cb.Module(
        """
        __global__ void negate(const float* x, float* out) { out[blockIdx.x] = -x[blockIdx.x]; }
        void run(cudaStream_t stream, const float* x, float* out, int n) {
          negate<<<n, 1, 0, stream>>>(x, out);
          cudaStreamSynchronize(stream);
        }""",
        options="--cudart=shared",
    )
    plan.call(module["run"], args=(x, out, x.size))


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


def as_bytes(tree):
    return jax.tree.map(lambda array: (array.dtype, np.asarray(array).tobytes()), tree)


def containers():
    (x,) = whole_numbers((64, 64))
    mask = cb.BlockMask(np.int32([[[[1, 0]]]]), np.int32([[[2]]]), 64, np.int32([40, 64]))
    return mask, *cb.mxfp8.quantize(x, "both", scale_layout="padded", group_sizes=np.int32([40, 24]))


def every_op_inputs():
    q, k, x = whole_numbers((1, 2, 8, 16), (1, 1, 128, 16), (64, 64))
    return q / 4, k / 4, x, *containers()


def every_op(q, k, x, mask, rows, grouped):
    """No option has its default, so that one which is renamed changes a result."""
    lengths, sinks = jnp.array([100]), jnp.array([0.5, -1.0])
    rules = {"window": (90, 3), "scale": 0.5, "softcap": 3.0, "sinks": sinks, "return_lse": True}

    def attend(q, k):
        ids = jnp.ones((1, 8), int), (jnp.arange(128)[None] % 5 > 0).astype(int)
        options = {"causal": "bottom_right", "layout": "bhsd", "deterministic": True}
        return cb.attention(q, k, k, mask, kv_lengths=lengths, segment_ids=ids, **options, **rules)

    attended, backward = jax.vjp(attend, q, k)
    pages, table = k.reshape(8, 16, 1, 16), jnp.arange(8)[None, ::-1]
    cast = {"direction": "both", "format": "e5m2", "scale_layout": "swizzled", "rounding": "floor", "block_2d": True}
    form = {"activation": "silu", "gated": True, "group_sizes": grouped.group_sizes}
    w = cb.mxfp8.quantize(jnp.tile(x, (3, 1)), scale_layout="swizzled")
    return [
        attended,
        backward(attended),
        cb.paged_attention(q.swapaxes(1, 2), pages, pages, table, lengths, mask, **rules),
        cb.mxfp8.quantize(x, **cast, **form),
        cb.mxfp8.quantize_gradient(x[:, :32], x, return_dbias=True, **cast, **form),
        cb.mxfp8.quantize_norm(x, x[0], x[1], kind="layer", epsilon=0.5, return_stats=True, **cast),
        cb.mxfp8.dequantize(grouped, "float16"),
        cb.mxfp8.matmul(*cb.mxfp8.quantize(x, "both", scale_layout="swizzled")[::-1], "float32"),
        cb.mxfp8.matmul(rows, cb.mxfp8.quantize(x, "colwise"), "float16"),
        cb.mxfp8.mla_q_projection(x.astype(ml_dtypes.bfloat16), w, x / 4, -x / 4),
        jax.vmap(cb.mxfp8.quantize)(x.reshape(2, 32, 64)),
    ]


def blockwise():
    return cb.fp8.quantize(np.arange(260, dtype=np.float32).reshape(2, 130), block_2d=True, rounding="none")


def problems(program, inputs):
    """How tuning tables name its calls."""
    calls, _ = calls_of(program, inputs, {})
    return "".join(f"{op.problem(inputs)}\n" for op, inputs in calls)


def make_steps():
    return other_steps.plan(cb.Spec((8, 16), "float32"))._core.serialize()


MAKERS = {
    "plan_v1.bin": lambda: make_plan().serialize(),
    "steps_v1.bin": make_steps,
    "steps_v1.txt": lambda: f"{cb.Plan.load(GOLDEN / 'steps_v1.bin')}\n".encode(),
    "host_calls_v3.bin": lambda: host_calls.plan(cb.Spec(4, "float32"))._core.serialize(),
    "host_calls_v3.txt": lambda: f"{cb.Plan.load(GOLDEN / 'host_calls_v3.bin')}\n".encode(),
    "gpu_v1.exported": lambda: export(users_program, *symbolic("n", "rows, n"), platforms=["cuda"]).serialize(),
    "cpu_v1.exported": lambda: export(library_program, *symbolic("b, 4, n, 8", "b, 2, n, 8", "4")).serialize(),
    "cpu_sharded_v1.exported": lambda: export_sharded().serialize(),
    "every_op_v1.exported": lambda: export(every_op, *every_op_inputs()).serialize(),
    "problems_v1.txt": lambda: problems(every_op, every_op_inputs()).encode(),
    "ops_of_0_2_v1.exported": lambda: export(golden_calls_0_2.program, *golden_calls_0_2.inputs()).serialize(),
    "problems_of_0_2_v1.txt": lambda: problems(golden_calls_0_2.program, golden_calls_0_2.inputs()).encode(),
    "gpu_unrecorded_v1.exported": lambda: export(waited_for, *symbolic("n"), platforms=["cuda"]).serialize(),
    "fp8_v1.pickle": lambda: pickle.dumps(blockwise()),
    "containers_v1.pickle": lambda: pickle.dumps(containers()),
}

if __name__ == "__main__":
    os.environ["CUBIND_ARCH"] = "sm_90a"
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    for name, make in MAKERS.items():
        if not (GOLDEN / name).exists():
            (GOLDEN / name).write_bytes(make())
