"""What compilers emit for ordinary CUDA C++, with the checkers on. Under --gpu the card must give the same."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cubind as cb
from tests.emulator.card_digests import on_card

rng = np.random.default_rng(0)


@pytest.fixture
def run(device):
    """Launches `kernel(x, out)`, with `out` zeroed."""

    def launch(source, x, out=None, **shape):
        module = cb.Module(source)

        @cb.op(outputs=lambda x: out or x)
        def op(plan, x, out):
            plan.fill(out, 0)
            plan.launch(module["kernel"], args=(x, out), **{"grid": 1, "block": x.shape[0]} | shape)

        if device == "cuda":
            return on_card(op, [x])
        results = []
        for seed in range(2):
            with cb.emulate("sm_90a", seed=seed):
                results.append(op(x))
        assert_array_equal(*results)
        return results[0]

    return launch


LIBM = {
    **{
        f"{name}(x)": getattr(math, name)
        for name in "exp expm1 log log2 log1p sin cos tan atan sinh tanh asinh".split()
    },
    **{f"{name}(x)": getattr(math, name) for name in "sqrt cbrt erf erfc floor".split()},
    "tgamma(x)": math.gamma,
    "pow(x, -x)": lambda x: x**-x,
    "sin(x * 1099511627776)": lambda x: math.sin(x * 2**40),
    "fmod(x * 4096, x - x + 3)": lambda x: math.fmod(x * 4096, 3),
}


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_libm(run, name, dtype):
    calls = "".join(f"out[{row * 64} + threadIdx.x] = {call};\n" for row, call in enumerate(LIBM))
    x = rng.uniform(0.01, 8, 64).astype(dtype)
    source = f"__global__ void kernel(const {name}* all, {name}* out) {{ const {name} x = all[threadIdx.x]; {calls} }}"
    got = run(source, x, cb.Spec((len(LIBM), 64), dtype))
    assert_allclose(got, [[call(float(each)) for each in x] for call in LIBM.values()], rtol=10 * np.finfo(dtype).eps)


def test_halves_and_fp8(run):
    source = r"""
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    #include <cuda_fp8.h>
    __global__ void kernel(const float* x, float* out) {
      const float value = x[threadIdx.x];
      const __half2 pair = __floats2half2_rn(value, -value);
      out[threadIdx.x] = __high2float(__hmul2(pair, pair));
      out[64 + threadIdx.x] = __nv_bfloat16(value) + __nv_bfloat16(1);
      out[128 + threadIdx.x] = static_cast<float>(__nv_fp8_e4m3(value));
    }"""
    x = rng.normal(0, 9, 64).astype(np.float32)
    bf16 = ml_dtypes.bfloat16
    expected = [x.astype(np.float16) ** 2, x.astype(bf16) + bf16(1), x.astype(ml_dtypes.float8_e4m3fn)]
    assert_array_equal(run(source, x, cb.Spec((3, 64), x.dtype)), [row.astype(np.float32) for row in expected])


def test_calls_recursion_and_local_memory_in_divergent_threads(run):
    source = r"""
    struct Pair { int low; long long high; };
    struct Shape { __device__ virtual int area(int size) const = 0; };
    struct Square : Shape { __device__ int area(int size) const override { return size * size; } };
    struct Line : Shape { __device__ int area(int size) const override { return -size; } };
    __device__ __noinline__ int measure(const Shape& shape, int size) { return shape.area(size); }
    __device__ __noinline__ Pair fibonacci(int n, int* calls) {
      int own = 0;
      const Pair pair = n < 2 ? Pair{n, 1} : Pair{fibonacci(n - 1, &own).low + fibonacci(n - 2, &own).low, n};
      *calls += own + 1;
      return pair;
    }
    __constant__ int offsets[3] = {100, 200, 300};
    __global__ void kernel(const int* x, int* out) {
      const int n = x[threadIdx.x];
      int calls = 0, table[16];
      for (int at = 0; at < 16; ++at) table[(at + n) % 16] = at;
      const Square square;
      const Line line;
      const int area = measure(n % 2 ? static_cast<const Shape&>(square) : line, n);
      const int value = fibonacci(n, &calls).low;
      out[threadIdx.x] = value + 1000 * calls + area + table[3 * n % 16] + offsets[n % 3];
    }"""
    x, numbers = rng.integers(0, 10, 50, np.int32), np.array([0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55])
    areas = np.where(x % 2, x * x, -x)
    assert_array_equal(
        run(source, x), numbers[x] + 1000 * (2 * numbers[x + 1] - 1) + areas + 2 * x % 16 + x % 3 * 100 + 100
    )


def test_cub_block_primitives(run):
    source = r"""
    #include <cub/block/block_radix_sort.cuh>
    #include <cub/block/block_reduce.cuh>
    #include <cub/block/block_scan.cuh>
    __global__ void kernel(const int* x, int* out) {
      using Sort = cub::BlockRadixSort<int, 96, 2>;
      using Scan = cub::BlockScan<int, 96>;
      using Reduce = cub::BlockReduce<int, 96>;
      __shared__ union { Sort::TempStorage sort; Scan::TempStorage scan; Reduce::TempStorage reduce; } storage;
      int items[2] = {x[2 * threadIdx.x], x[2 * threadIdx.x + 1]};
      Sort(storage.sort).Sort(items);
      __syncthreads();
      Scan(storage.scan).InclusiveSum(items, items);
      __syncthreads();
      const int total = Reduce(storage.reduce).Sum(items);
      out[2 * threadIdx.x] = threadIdx.x == 0 ? total : items[0];
      out[2 * threadIdx.x + 1] = items[1];
    }"""
    x = rng.integers(-999, 999, 192, np.int32)
    sums = np.sort(x).cumsum()
    assert_array_equal(run(source, x, block=96), [sums.sum(), *sums[1:]])


def test_cooperative_groups_larger_and_smaller_than_a_warp(run):
    source = r"""
    #include <cooperative_groups.h>
    #include <cooperative_groups/reduce.h>
    namespace cg = cooperative_groups;
    __global__ void kernel(const int* x, int* out) {
      const auto block = cg::this_thread_block();
      const int own = x[threadIdx.x], large = cg::reduce(cg::tiled_partition<64>(block), own, cg::plus<int>());
      out[threadIdx.x] = large * cg::reduce(cg::tiled_partition<4>(block), own, cg::greater<int>());
    }"""
    x = rng.integers(0, 99, 128, np.int32)
    assert_array_equal(run(source, x), x.reshape(2, 64).sum(1).repeat(64) * x.reshape(32, 4).max(1).repeat(4))


def test_lanes_meet_from_different_branches_and_without_those_that_have_left(run):
    source = r"""
    __global__ void kernel(const int* x, int* out) {
      __shared__ int tile[64];
      const int at = threadIdx.x;
      tile[at] = x[at];
      if (at >= 60) return;
      int value;
      if (at % 2) {
        asm volatile("shfl.sync.bfly.b32 %0, %1, 1, 31, -1;" : "=r"(value) : "r"(2 * x[at]));
      } else {
        asm volatile("shfl.sync.bfly.b32 %0, %1, 0x1, 31, -1;" : "=r"(value) : "r"(3 * x[at]));
      }
      __syncthreads();
      out[at] = value + tile[63 - at];
    }"""
    x, at = rng.integers(0, 99, 64, np.int32), np.arange(64)
    assert_array_equal(run(source, x), np.where(at < 60, x[at ^ 1] * (2 + at % 2) + x[::-1], 0))


def test_a_lock_that_the_lanes_of_one_warp_and_other_blocks_fight_for(run):
    source = r"""
    __global__ void kernel(const int* x, int* out) {
      while (atomicCAS(out, 0, 1) != 0) {}
      __threadfence();
      out[1] += x[threadIdx.x];
      __threadfence();
      atomicExch(out, 0);
    }"""
    x = rng.integers(0, 99, 40, np.int32)
    assert_array_equal(run(source, x, cb.Spec(2, x.dtype), grid=3), [0, 3 * x.sum()])


def test_blocks_that_wait_for_later_ones(run):
    source = r"""
    #include <cuda/atomic>
    __global__ void kernel(const int* x, int* out) {
      using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;
      int* own = out + 2 * blockIdx.x;
      while (blockIdx.x + 1 < gridDim.x && Flag(own[3]).load(cuda::memory_order_acquire) == 0) {}
      own[0] = x[blockIdx.x] + (blockIdx.x + 1 < gridDim.x ? own[2] : 0);
      Flag(own[1]).store(1, cuda::memory_order_release);
    }"""
    x = rng.integers(0, 99, 40, np.int32)
    assert_array_equal(run(source, x, cb.Spec((40, 2), x.dtype), grid=40, block=1)[:, 0], x[::-1].cumsum()[::-1])


def test_the_last_block_sums_the_others(run):
    source = r"""
    __global__ void kernel(const int* x, int* out) {
      __shared__ bool is_last;
      if (threadIdx.x == 0) {
        out[2 + blockIdx.x] = x[blockIdx.x];
        __threadfence();
        is_last = atomicAdd(out, 1) == gridDim.x - 1;
      }
      __syncthreads();
      if (is_last) atomicAdd(out + 1, out[2 + threadIdx.x]);
    }"""
    x = rng.integers(0, 99, 64, np.int32)
    assert_array_equal(run(source, x, cb.Spec(66, x.dtype), grid=64), [64, x.sum(), *x])


def test_wmma_and_the_pipeline_of_copies(run):
    source = r"""
    #include <cooperative_groups.h>
    #include <cuda/barrier>
    #include <mma.h>
    using namespace nvcuda::wmma;
    __global__ void kernel(const __half* x, float* out) {
      alignas(32) __shared__ __half tile[256];
      #pragma nv_diag_suppress static_var_with_dynamic_init
      __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
      if (threadIdx.x == 0) init(&barrier, 32);
      __syncthreads();
      cuda::memcpy_async(cooperative_groups::this_thread_block(), tile, x, cuda::aligned_size_t<8>(512), barrier);
      barrier.arrive_and_wait();
      fragment<matrix_a, 16, 16, 16, __half, row_major> a;
      fragment<matrix_b, 16, 16, 16, __half, col_major> b;
      fragment<accumulator, 16, 16, 16, float> sums;
      fill_fragment(sums, 1);
      load_matrix_sync(a, tile, 16);
      load_matrix_sync(b, x + 256, 16);
      mma_sync(sums, a, b, sums);
      for (float& sum : sums.x) sum *= 2;
      store_matrix_sync(out, sums, 16, mem_row_major);
    }"""
    x = rng.integers(-4, 5, (32, 16)).astype(np.float16)
    assert_array_equal(run(source, x, cb.Spec((16, 16), np.float32)), 2 * (x[:16] @ x[16:].T + 1))


def test_printf(capfd):
    module = cb.Module(r"""
    __global__ void say(const float* x, float* out) {
      printf("%d: %5.2f|%-4s|%llx|%c|%*u|%e %%\n", -int(threadIdx.x), x[0], "ab", 1ull << 40, 'z', 3, 7u, 0.5);
      *out = 0;
    }""")

    @cb.op(outputs=lambda x: x)
    def said(plan, x, out):
        plan.launch(module["say"], grid=1, block=2, args=(x, out))

    with cb.emulate("sm_80"):
        said(np.float32([1.5]))
    assert capfd.readouterr().out == "".join(f"{at}:  1.50|ab  |10000000000|z|  7|5.000000e-01 %\n" for at in (0, -1))
