"""TMA's boxes and a cluster's exchanges, for comparison with the card. Each case gives an op and its inputs."""

import functools

import ml_dtypes
import numpy as np

import cubind as cb
from tests.emulator.instruction_kernels import random_bits

PRELUDE = r"""
struct alignas(64) TensorMap { char opaque[128]; };
__device__ unsigned shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }
__device__ void init(unsigned long long& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.proxy.async;" ::"r"(shared(&barrier)), "r"(arrivals) : "memory");
}
__device__ void expect(unsigned long long& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared(&barrier)), "r"(bytes) : "memory");
}
__device__ void wait(unsigned long long& barrier, int parity) {
  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}"
               ::"r"(shared(&barrier)), "r"(parity) : "memory");
}
__device__ void fence_proxy() { asm volatile("fence.proxy.async;" ::: "memory"); }
"""

TILE_BYTES = 8192
BOXES = r"""
// Loads a box and shows the shared memory as it is. Then stores it to another tensor.
__global__ void move_box(const __grid_constant__ TensorMap from, const __grid_constant__ TensorMap to,
                         unsigned char* seen, int offset, int bytes) {
  alignas(1024) __shared__ unsigned char tile[TILE_BYTES];
  __shared__ unsigned long long done;
  for (int at = threadIdx.x; at < TILE_BYTES; at += blockDim.x) tile[at] = 0xEE;
  if (threadIdx.x == 0) init(done, 1);
  fence_proxy();
  __syncthreads();
  if (threadIdx.x == 0) {
    expect(done, bytes);
    asm volatile(LOAD ::"r"(shared(tile + offset)), "l"(&from), "r"(shared(&done)) : "memory");
  }
  wait(done, 0);
  for (int at = threadIdx.x; at < TILE_BYTES; at += blockDim.x) seen[at] = tile[at];
  if (threadIdx.x == 0) {
    asm volatile(STORE "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::"l"(&to), "r"(shared(tile + offset))
                 : "memory");
  }
}"""


def box_case(dtype, shape, box, origin, *, offset=0, adds=False, width=None, **options):
    """`width` makes the rows of the tensor shorter than those of the array."""
    rank, dtype = len(shape), np.dtype(dtype)
    load_at, store_at = (", ".join(str(max(at, least)) for at in origin[::-1]) for least in (-999, 0))
    store = f"cp.{'reduce.' * adds}async.bulk.tensor.{rank}d.global.shared::cta{'.add' * adds}.bulk_group"
    defines = {
        "TILE_BYTES": TILE_BYTES,
        "LOAD": f'"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes'
        f' [%0], [%1, {{{load_at}}}], [%2];"',
        "STORE": f'"{store} [%0, {{{store_at}}}], [%1];"',
    }
    module = cb.Module("".join(f"#define {name} {text}\n" for name, text in defines.items()) + PRELUDE + BOXES)
    if width:
        options |= {"shape": (*shape[:-1], width), "strides": (shape[-1],)}

    @cb.op(outputs=lambda x: (cb.Spec(TILE_BYTES, np.uint8), x))
    def boxes(plan, x, seen, out):
        plan.copy(out, x)
        maps = [cb.TensorMap(array, box=box, **options) for array in (x, out)]
        args = (*maps, seen, offset, int(np.prod(box)) * dtype.itemsize)
        plan.launch(module["move_box"], grid=1, block=128, args=args)

    return boxes, [(random_bits("box", int(np.prod(shape))) % 199 + 1).astype(dtype).reshape(shape)]


CLUSTER = r"""
#include <cooperative_groups.h>
namespace cg = cooperative_groups;
__device__ unsigned in_block(const void* pointer, int rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared(pointer)), "r"(rank));
  return address;
}

// Each row of `rows` comes from other blocks in another way.
__global__ void exchange(const unsigned* x, unsigned* out) {
  alignas(16) __shared__ unsigned own[64], rows[6][64];
  __shared__ unsigned long long done;
  const cg::cluster_group cluster = cg::this_cluster();
  const int rank = cluster.block_rank(), next = (rank + 1) % 4, at = threadIdx.x;
  const int block = blockIdx.y * gridDim.x + blockIdx.x;
  rows[2][at] = rows[3][at] = own[at] = x[block * 64 + at];
  if (at == 0) init(done, 2), expect(done, 4 * 256);
  fence_proxy();
  cluster.sync();
  rows[0][at] = cluster.map_shared_rank(own, next)[63 - at] + cluster.block_index().y + __clusterIdx().x;
  atomicAdd(cluster.map_shared_rank(rows[3], next) + at / 2, own[at]);
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
               ::"r"(in_block(&rows[1][at], next)), "r"(own[at]), "r"(in_block(&done, next)) : "memory");
  asm volatile("red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.max.u32 [%0], %1, [%2];"
               ::"r"(in_block(&rows[2][at], next)), "r"(own[at]), "r"(in_block(&done, next)) : "memory");
  if (at == 0) {
    asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];"
                 ::"r"(in_block(rows[4], next)), "r"(shared(own)), "r"(in_block(&done, next)) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1], 64, [%2], %3;"
                 ::"r"(shared(&rows[5][16 * rank])), "l"(x + block * 64), "r"(shared(&done)), "h"(short{15}) : "memory");
    asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(in_block(&done, next)) : "memory");
  }
  wait(done, 0);
  cluster.sync();
  for (int row = 0; row < 6; ++row) out[(block * 6 + row) * 64 + at] = rows[row][at];
}"""


def cluster_case():
    module = cb.Module(PRELUDE + CLUSTER)

    @cb.op(outputs=lambda x: (cb.Spec((8, 6, 64), x.dtype),))
    def exchanged(plan, x, out):
        plan.launch(module["exchange"], grid=(4, 2), cluster=(2, 2), block=64, args=(x, out))

    return exchanged, [random_bits("cluster", 8 * 64).astype(np.uint32)]


def _box(*args, **options):
    return functools.partial(box_case, *args, **options)


TRANSFERS = {
    "1d": _box("uint8", (300,), (64,), (256,)),
    "2d": _box("float32", (40, 24), (16, 8), (30, 20)),
    "2d-before-the-start": _box("float16", (40, 64), (8, 32), (-3, -8)),
    "2d-nan": _box("float32", (10, 24), (16, 8), (0, 20), fill_nan=True),
    "2d-nan-bf16": _box(ml_dtypes.bfloat16, (10, 24), (16, 16), (0, 16), fill_nan=True),
    "2d-ragged-rows": _box("float32", (12, 24), (8, 16), (-2, 8), width=18),
    "3d-swizzle-32": _box("float16", (3, 20, 64), (2, 9, 16), (1, 4, 16), swizzle_bytes=32),
    "3d-swizzle-64": _box("float16", (3, 20, 64), (2, 16, 32), (2, 8, 16), swizzle_bytes=64),
    "4d-swizzle-128": _box("float32", (3, 2, 20, 64), (2, 1, 16, 32), (0, 1, 8, 16), swizzle_bytes=128),
    "swizzle-off-its-period": _box("float32", (20, 64), (16, 32), (-1, 0), swizzle_bytes=128, offset=384),
    "swizzle-wider-than-the-box": _box("float32", (20, 64), (16, 8), (-1, 0), swizzle_bytes=128),
    "5d": _box("float64", (2, 3, 4, 5, 6), (2, 2, 2, 3, 4), (1, 0, 3, 1, 4)),
    "adds": _box(ml_dtypes.bfloat16, (40, 64), (16, 64), (30, 0), swizzle_bytes=128, adds=True),
    "cluster": cluster_case,
}
