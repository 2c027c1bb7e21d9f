"""Each kind of fault is found on every schedule, and named with its lines. The mended kernel gets no report.

A kernel has its fault where `faulty` is true. "here" and "there" mark the lines that the message must name.
"""

import re

import numpy as np
import pytest

import cubind as cb
from tests.emulator.transfer_cases import PRELUDE

HELPERS = r"""
__device__ void load(float* to, const float* from, int bytes, unsigned long long& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared(to)), "l"(from), "r"(bytes), "r"(shared(&done)) : "memory");
}
__device__ void store(float* to, const float* from) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 512; cp.async.bulk.commit_group;"
               ::"l"(to), "r"(shared(from)) : "memory");
}
__device__ void multiply(float4& sums, unsigned a, const float* tile) {
  asm volatile("wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {%0, %1, %2, %3},"
               " {%4, %4, %4, %4}, %5, 1, 1, 1; wgmma.commit_group.sync.aligned;"
               : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
               : "r"(a), "l"(shared(tile) / 16ull | 8 << 16) : "memory");
}
__device__ void await(float4& sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)::"memory");
}
__device__ __noinline__ int descend(volatile int* depth) { volatile int own = *depth - 1; return own == 0 ? 0 : descend(&own) + own; }

__global__ void kernel(const float* x, float* out, bool faulty) {
  alignas(128) __shared__ float tile[128];
  __shared__ unsigned long long done;
  const int at = threadIdx.x;
"""
FILLED = "tile[at] = x[at]; fence_proxy(); __syncthreads(); float4 sums{};\n"
READY = "if (at == 0) init(done, 1);\n__syncthreads();\n"

# The kernel's body, what the message says, and anything unusual about the launch.
FAULTS = {
    "past-a-buffer": (
        "out[at] = x[at + faulty];  // here",
        r"out of bounds in kernel: thread \(127, 0, 0\) of block \(0, 0, 0\) reads 4 bytes at byte 512 of x \(512 bytes\)",
    ),
    "far-before-a-buffer": ("out[at - faulty * 100000000] = 1;  // here", r"writes 4 bytes at byte -3999\d+ of out"),
    "null": (
        "reinterpret_cast<float*>(size_t(out) >> 60 * faulty)[at] = 1;  // here",
        r"the address 0x\w+, which is in no buffer",
    ),
    "past-a-shared-array": (
        "__shared__ float next[128]; next[at] = 1; tile[at + faulty] = x[at];  // here\n"
        "__syncthreads(); out[at] = tile[1 + at / 2] + next[at / 2];",
        r"out of bounds .* byte 512 of the shared variable tile \(512 bytes\)",
    ),
    "no-dynamic-memory": (
        "extern __shared__ float more[]; if (faulty) more[at] = 1;  // here",
        r"out of bounds .* writes 4 bytes at byte \d+ of (dynamic shared memory|the shared variable)",
    ),
    "past-a-local-array": (
        "volatile float own[4] = {}; out[at] = own[at % 4 + faulty * 64];  // here",
        "out of bounds .* of local memory",
    ),
    "endless-recursion": ("int depth = faulty ? -1 : 9; out[at] = descend(&depth);", "nests more than 1024 calls"),
    "misaligned": (
        "out[at] = reinterpret_cast<const float2*>(x + faulty)[at / 4].x * reinterpret_cast<const float2*>(x + faulty)[at / 4].y;  // here",
        r"misaligned address .* reads 8 bytes at byte \d+ of x, but the address must be a multiple of 8",
    ),
    "writes-an-input": ("(faulty ? const_cast<float*>(x) : out)[at] = 1;  // here", "write to an input .* of x"),
    "unwritten": (
        "if (at > 0 || !faulty) tile[at] = 1;\n__syncthreads();\nout[at] = tile[127 - at];  // here",
        r"read of unwritten shared memory .* thread \(127, 0, 0\) .* byte 0 of the shared variable tile",
    ),
    "no-barrier-before-a-read": (
        FILLED + "tile[at] = at;  // there\nif (!faulty) __syncthreads();\nout[at] = tile[at ^ 64];  // here",
        "data race .* of the shared variable tile",
    ),
    "lanes-of-one-warp": (
        FILLED + "tile[at] = at;  // there\nif (!faulty) __syncwarp();\nout[at] = tile[at ^ 1];  // here",
        "data race",
    ),
    "half-a-warp": (
        FILLED
        + "tile[at] = at;  // there\n__syncwarp(faulty ? 0xFFFF << (at & 16) : ~0u);\nout[at] = tile[at ^ 16];  // here",
        "data race",
    ),
    "one-warp-of-many-readers": (
        FILLED + "out[at] = tile[0];  // there\n"
        'if (at < 64 || !faulty) asm volatile("bar.sync 1, %0;" ::"r"(faulty ? 64 : 96) : "memory");\n'
        "if (at == 0) *static_cast<volatile float*>(tile) = -1;  // here",
        "data race",
        {"block": 96},
    ),
    "two-blocks": (
        "if (at == 0) faulty ? void(*out += 1) : void(atomicAdd(out, 1));  // here",
        r"data race .* byte 0 of out(.|\n)* No fence and atomic order the two blocks",
        {"grid": 2},
    ),
    "a-flag-with-no-fence": (
        "volatile float* flag = out + 1;\nif (at > 0) return;\nif (blockIdx.x == 0) {\nout[0] = 5;  // there\n"
        "if (!faulty) __threadfence();\n*flag = 1;\n} else {\nwhile (*flag != 1) {}\n"
        "__threadfence(); out[2] = out[0];  // here\n}",
        "data race",
        {"grid": 2},
    ),
    "copy-not-awaited": (
        'asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared(tile + at)), "l"(x + at) : "memory");  // there\n'
        'asm volatile("cp.async.commit_group; cp.async.wait_group 1;" ::: "memory");\n'
        'if (!faulty) asm volatile("cp.async.wait_group 0;" ::: "memory");\n'
        "__syncthreads();\nout[at] = tile[127 - at];  // here",
        r"data race(.|\n)* That is asynchronous",
    ),
    "tma-not-awaited": (
        READY + "if (at == 0) expect(done, 512), load(tile, x, 512, done);  // there\n__syncthreads();\n"
        "if (!faulty) wait(done, 0);\nout[at] = tile[at];  // here",
        r"data race(.|\n)* That is asynchronous",
    ),
    "too-few-bytes-expected": (
        READY
        + "if (at == 0) expect(done, faulty ? 256 : 512), load(tile, x, 256, done), load(tile + 64, x, 256, done);\n"
        "wait(done, 0);\nout[at] = tile[at];",
        "data race",
    ),
    "tma-after-a-read": (
        FILLED + READY + "out[at] = tile[at];  // there\nif (!faulty) fence_proxy();\n__syncthreads();\n"
        "if (at == 0) expect(done, 512), load(tile, x, 512, done);  // here\nwait(done, 0);",
        "missing proxy fence",
    ),
    "a-fence-before-the-write": (
        "fence_proxy();\ntile[at] = x[at];  // there\nif (!faulty) fence_proxy();\n__syncthreads();\n"
        "if (at == 32) store(out, tile);  // here",
        "missing proxy fence",
    ),
    "store-not-awaited": (
        FILLED + "if (at == 0) store(out, tile);  // there\n"
        'if (!faulty) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");\n__syncthreads();\n'
        "static_cast<volatile float*>(tile)[at] = -1;  // here",
        r"data race(.|\n)* That is asynchronous",
    ),
    "wgmma-with-no-fence": (
        "tile[at] = x[at];  // there\nif (!faulty) fence_proxy();\n__syncthreads(); float4 sums{};\n"
        "multiply(sums, 1, tile);  // here\nawait(sums); out[at] = sums.x;",
        "missing proxy fence",
    ),
    "wgmma-sums-read-early": (
        FILLED
        + "multiply(sums, 1, tile);  // there\nif (faulty) out[at] = sums.x * 3;  // here\nawait(sums); out[at] += sums.y;",
        "wgmma in flight .* reads an accumulator",
    ),
    "wgmma-register-written-early": (
        FILLED + "#pragma unroll 1\nfor (int step = 0; step < gridDim.x * 2; ++step) {\n"
        "const unsigned a = __float_as_uint(x[step]);  // here\nmultiply(sums, a, tile);  // there\n"
        "if (!faulty) await(sums);\n}\nawait(sums); out[at] = sums.x;",
        "wgmma in flight .* writes an operand",
    ),
    "wgmma-tile-written-early": (
        FILLED + "multiply(sums, 1, tile);  // there\nif (!faulty) await(sums);\n__syncthreads();\n"
        "static_cast<volatile float*>(tile)[at] = -1;  // here\nawait(sums); out[at] = sums.x;",
        "wgmma in flight .* writes byte",
    ),
    "barriers-that-cross": (
        'if (faulty && at >= 96) asm volatile("bar.sync 2, 128;");  // there\nasm volatile("bar.sync 1, 128;");  // here',
        r"deadlock in kernel(?=(.|\n)*threads 0-95 of block \(0, 0, 0\) wait)(?=(.|\n)*threads 96-127 )",
    ),
    "a-lane-that-never-comes": (
        "if (!faulty || at != 7) __syncwarp();  // here\n__syncthreads();  // there",
        r"deadlock(.|\n)*threads 0-6, 8-31 of",
    ),
    "too-many-bytes-expected": (
        READY + "if (at == 0) expect(done, 512 + 16 * faulty), load(tile, x, 512, done);\nwait(done, 0);  // here",
        "threads 0-127 .* wait for the mbarrier at byte 0 of the shared variable done.* lacks 0 of 1 arrivals and 16 bytes",
    ),
    "mbarrier-used-before-it-is-ready": (
        "if (at == 0) init(done, 1);\nif (!faulty) __syncthreads();\nwait(done, 1);  // here",
        "data race|nothing has initialized",
    ),
    "a-block-that-has-left": (
        'tile[at] = 1; asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");\n'
        "if (blockIdx.x == 0) { while (clock64() < 100000) {}\n"
        "out[at] = static_cast<float*>(__cluster_map_shared_rank(tile, 1))[at]; }  // here\n"
        'if (!faulty) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");',
        "block of rank 1, but that block has exited",
        {"grid": 2, "cluster": 2},
    ),
    "never-ends": (
        'for (unsigned n = 0; n != 8 + faulty; n += 2) asm volatile("nanosleep.u32 0;");  // here',
        "endless loop",
    ),
    "waits-for-ever": (
        "if (blockIdx.x == 0 && !faulty) atomicExch(out, 7);\nwhile (atomicAdd(out, 0) != 7) {}  // here",
        "endless loop .* raise max_instructions",
        {"grid": 300},
    ),
    "assertion": (
        "assert(!faulty || at != 77);  // here",
        r"thread \(77, 0, 0\) .* fails the assertion `!faulty \|\| at != 77`",
    ),
    "trap": ("if (faulty) __trap();  // here", "trap in kernel"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_and_the_mended_kernel_passes(name, tmp_path):
    body, message, *shape = FAULTS[name]
    path = tmp_path / "faults.cu"
    path.write_text(f"{PRELUDE}{HELPERS}{body}\n}}")
    module, x = cb.Module.from_file(path), np.arange(128, dtype=np.float32)
    marked = [at for at, line in enumerate(path.read_text().splitlines(), 1) if re.search("// t?here$", line)]

    @cb.op(outputs=lambda x, faulty: x)
    def op(plan, x, out, *, faulty):
        plan.fill(out, 0)
        plan.launch(module["kernel"], args=(x, out, faulty), **{"grid": 1, "block": 128} | dict(*shape))

    for seed in range(6):
        with cb.emulate("sm_90a", seed=seed, max_instructions=500_000):
            op(x, faulty=False)
            with pytest.raises(cb.KernelFault, match=message) as caught:
                op(x, faulty=True)
        assert set(marked) <= set(map(int, re.findall(r"faults\.cu:(\d+)", str(caught.value)))), caught.value


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("vadd.u32.u32.u32 %0, %0, %0;", "the instruction vadd.u32.u32.u32"),
        ("mov.u32 %0, %%pm0;", "%pm0"),
        (
            "{.reg .b128 wide; .reg .b64 a; mov.b128 wide, {a, a}; mov.b128 {a, _}, wide; cvt.u32.u64 %0, a;}",
            "mov.b128",
        ),
    ],
)
def test_what_is_unknown_is_refused_by_name(statement, name):
    module = cb.Module(f'__global__ void odd(unsigned* out) {{ asm volatile("{statement}" : "+r"(*out)); }}')

    @cb.op(outputs=lambda x: x)
    def op(plan, x, out):
        plan.launch(module["odd"], grid=1, block=1, args=(out,))

    with cb.emulate("sm_90a"), pytest.raises(cb.Unsupported, match=f"does not know .*{name}, in odd\n.*test_faults.py"):
        op(np.uint32([0]))
