// Split-KV, for short calls and for even work, in one launch. The blocks of a cluster take a query tile's keys
// round-robin, and then each merges a part of the results, which the others send to its shared memory.
#pragma once

#include "cubind/device/cluster.cuh"
#include "cubind/ops/attention/paged/block.cuh"

namespace cubind::attention::paged {

template <class Kernel, bool kClustered = Kernel::kTiling.splits != 1>
struct SplitSmem {
  Block<Kernel> block;
};

template <class Kernel>
struct SplitSmem<Kernel, true> {
  static constexpr int kItems = Kernel::kTiling.rows * Block<Kernel>::kRowItems;

  Block<Kernel> block;
  /// By sender, then by row, then by this block's chunks of it.
  float4 sums[kItems];
  float2 weights[kItems];
  Barrier received;
};

/// Brings what the lookups will read into L2, so that their chain waits for DRAM once at most. After a programmatic
/// launch this overlaps the previous kernel. `thread` counts through the cluster, and takes one line of each array.
__device__ __forceinline__ void prefetch_tables(const QueryTile& q_tile, uint32_t thread) {
  const Params& params = q_tile.params;
  const uint32_t at = 32 * thread;
  if (params.has_mask) {
    if (at < params.max_count) prefetch_to_l2(q_tile.list() + at);
    if (thread == 0) prefetch_to_l2(q_tile.count());
  }
  if (thread == 0) prefetch_to_l2(q_tile.of(params.kv_lengths));
  if (at < params.max_pages) prefetch_to_l2(q_tile.of(params.page_table) + at);
  if (at < params.heads && params.sinks.data != nullptr) prefetch_to_l2(q_tile.of(params.sinks) + at);
  if (thread / 4 < q_tile.rows && thread % 4 * 64 < params.dim) {
    prefetch_to_l2(q_tile.query(thread / 4) + thread % 4 * 64);
  }
}

/// `splits` is the size of the cluster: a power of 2, which therefore divides the items of a row.
template <class Kernel>
__device__ __forceinline__ void attend_in_cluster(const Params& params, uint32_t splits) {
  using Block = paged::Block<Kernel>;
  constexpr int kSplits = Kernel::kTiling.splits;
  constexpr bool kClustered = kSplits != 1;
  auto& smem = dynamic_smem<SplitSmem<Kernel>>();
  if constexpr (kSplits != kAnySplits) splits = kSplits;
  const uint32_t split = blockIdx.x % splits;
  const QueryTile q_tile = QueryTile::at(params, Block::kRows, blockIdx.x / splits);
  const uint32_t items = q_tile.rows * Block::kRowItems;
  prefetch_tables(q_tile, split * Block::kThreads + threadIdx.x);
  if constexpr (kClustered) {
    if (threadIdx.x == 0) smem.received.init(1);
    __syncthreads();  // init is an instruction of the whole warp, which racecheck takes for another lane's write.
    if (threadIdx.x == 0) smem.received.arrive_expecting(items * (sizeof(float4) + sizeof(float2)));
    __syncwarp();
    arrive_in_cluster();
  }
  const Share share = {int(split * Block::kStepTiles), int(splits * Block::kStepTiles), params.max_kv_tiles};
  start_kernel<Kernel>();
  smem.block.attend(q_tile, Keys(q_tile), share);
  near_end_of_kernel<Kernel>();

  if constexpr (kClustered) {
    // Each block finishes `width` items of every row.
    const uint32_t width = Block::kRowItems / splits;
    const uint32_t sender_stride = Block::kRows * width;
    wait_for_cluster();
    smem.block.merge_warps(q_tile, [&](uint32_t item, const Partial& partial) {
      const uint32_t owner = item % Block::kRowItems / width;
      const uint32_t at = split * sender_stride + item / Block::kRowItems * width + item % width;
      send(owner, smem.sums[at], partial.sums, smem.received);
      send(owner, smem.weights[at], partial.weight, smem.received);
    });
#pragma unroll 1
    for (uint32_t at = threadIdx.x; at < q_tile.rows * width; at += Block::kThreads) {
      const Output output = Block::output_of(q_tile, at / width * Block::kRowItems + split * width + at % width);
      smem.received.wait(0);
      output.store(merge<kSplits == kAnySplits ? kMaxSplits : kSplits>(splits, [&](int sender) {
        return Partial{(smem.sums + at)[sender * sender_stride], (smem.weights + at)[sender * sender_stride]};
      }));
    }
  } else {
    smem.block.merge_warps(q_tile,
                           [&](uint32_t item, const Partial& whole) { Block::output_of(q_tile, item).store(whole); });
  }
}

}  // namespace cubind::attention::paged
