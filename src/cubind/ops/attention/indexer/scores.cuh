// One query's scores against a list of keys, by mma (sm_80 on). A warp takes 16 keys of each tile as its rows.
#pragma once

#include "cubind/device/mma.cuh"
#include "cubind/ops/attention/indexer/rows.cuh"

namespace cubind::attention::indexer {

struct ScoresShared {
  alignas(16) char q[kMaxHeads][kRowBytes];
  char keys[2][kTileKeys][kRowBytes];
  float weights[kMaxHeads];
};
static_assert(sizeof(ScoresShared) == kScoresSmemBytes);

/// What this lane gives ldmatrix for a 16 x 16 matrix, whose quarters then come down the rows first.
__device__ __forceinline__ uint32_t down_first(const void* corner, int row_bytes = kRowBytes) {
  return shared_address(corner) + lane_index() % 16 * row_bytes + lane_index() / 16 * 16;
}
/// The same, across the columns first.
__device__ __forceinline__ uint32_t across_first(const void* corner, int row_bytes = kRowBytes) {
  return shared_address(corner) + (lane_index() % 8 + lane_index() / 16 * 8) * row_bytes + lane_index() / 8 % 2 * 16;
}

/// `List` gives the key at each place, or -1.
template <class Element, class List>
class KeyWalk {
 public:
  /// Of a thread's dot products with 16 heads, number 4 * j + 2 * h + e has the key of row lane / 4 + 8 * h, and
  /// head 8 * j + lane % 4 * 2 + e.
  using Dots = float[8];

  __device__ __forceinline__ KeyWalk(const Params& params, ScoresShared& shared, int64_t row, List list)
      : params_(params),
        shared_(shared),
        list_(list),
        keys_(params.k + row / params.q_len * params.kv_len * params.dim) {
    for (int at = threadIdx.x; at < 16 * 16 * ceil_div(params.heads, 16); at += kListThreads) {
      const bool exists = at / 16 < params.heads && at % 16 * 8 < params.dim;
      copy_async_if(exists, shared_address(shared.q[at / 16]) + at % 16 * 16,
                    params.q + (exists ? (row * params.heads + at / 16) * params.dim + at % 16 * 8 : 0));
    }
    if (threadIdx.x < kMaxHeads) {
      shared.weights[threadIdx.x] = threadIdx.x < params.heads ? params.weights[row * params.heads + threadIdx.x] : 0;
    }
  }

  /// Calls visit(place, key, stage) for each tile of the places, which are those of this lane's row: lane % 16 of its
  /// warp's. The whole tile is in shared memory then.
  template <class Visit>
  __device__ __forceinline__ void run(Range places, Visit visit) {
    const int own = threadIdx.x / 32 * 16 + lane_index() % 16;
    const auto key_at = [&](int first) { return first + own < places.end ? list_(first + own) : -1; };
    int key = key_at(places.start);
    int next = key_at(places.start + kTileKeys);
    fetch(key, 0);
    for (int first = places.start, stage = 0; first < places.end; first += kTileKeys, stage ^= 1) {
      const int later = key_at(first + 2 * kTileKeys);
      wait_for_copies<0>();
      __syncthreads();
      fetch(next, stage ^ 1);
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        load_matrices(rows_[step], down_first(shared_.keys[stage][threadIdx.x / 32 * 16]) + 32 * step);
      }
      visit(first + own, key, stage);
      key = next;
      next = later;
    }
    wait_for_copies<0>();
  }

  __device__ __forceinline__ void multiply(Dots& dots, int first_head) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) dots[i] = 0;
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t heads[4];
      load_matrices(heads, across_first(shared_.q[first_head]) + 32 * step);
      mma<Element>(dots, rows_[step], heads[0], heads[1]);
      mma<Element>(dots + 4, rows_[step], heads[2], heads[3]);
    }
  }

  __device__ __forceinline__ float weight(int first_head, int dot) const {
    return shared_.weights[first_head + dot / 4 * 8 + lane_index() % 4 * 2 + dot % 2];
  }

 private:
  __device__ __forceinline__ void fetch(int own_key, int stage) {
#pragma unroll
    for (int pair = 0; pair < 8; ++pair) {
      const int row = 2 * pair + lane_index() / 16;
      const int key = __shfl_sync(kWholeWarp, own_key, row);
      const int column = lane_index() % 16 * 8;
      const bool exists = key >= 0 && column < params_.dim;
      copy_async_if(exists, shared_address(shared_.keys[stage][threadIdx.x / 32 * 16 + row]) + 2 * column,
                    keys_ + (exists ? int64_t{key} * params_.dim + column : 0));
    }
    commit_copies();
  }

  const Params& params_;
  ScoresShared& shared_;
  List list_;
  const unsigned short* keys_;
  uint32_t rows_[kDim / 16][4];
};

template <class Element, class List>
__device__ __forceinline__ void score_list(const Params& params, int64_t row, List list, Range places, float* scores) {
  if (places.start >= places.end) return;
  KeyWalk<Element, List> walk(params, dynamic_smem<ScoresShared>(), row, list);
  walk.run(places, [&](int place, int key, int /*stage*/) {
    float sums[2] = {};
    for (int head = 0; head < params.heads; head += 16) {
      float dots[8];
      walk.multiply(dots, head);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i / 2 % 2] += walk.weight(head, i) * relu(dots[i]);
    }
    const float upper = __shfl_sync(kWholeWarp, sum_of_lanes<4>(sums[0]), lane_index() % 8 * 4);
    const float lower = __shfl_sync(kWholeWarp, sum_of_lanes<4>(sums[1]), lane_index() % 8 * 4);
    if (lane_index() < 16 && place < places.end)
      scores[place] = key < 0 ? -infinity() : (lane_index() < 8 ? upper : lower);
  });
}

struct ListedKeys {
  const int* indices;
  int kv_len;

  __device__ __forceinline__ int operator()(int place) const {
    const int key = indices[place];
    return key >= 0 && key < kv_len ? key : -1;
  }
};

template <class Element>
__device__ __forceinline__ void score_listed(const Params& params, const int* indices, float* scores) {
  const int64_t first = int64_t{blockIdx.x} * params.top_k;
  score_list<Element>(params, blockIdx.x, ListedKeys{indices + first, params.kv_len}, share_of({0, params.top_k}),
                      scores + first);
}

template <class Element>
__device__ __forceinline__ void score_candidates(const Params& params, const Chunk& chunk) {
  const int64_t row = row_of_block(params, chunk);
  score_list<Element>(
      params, row, [](int place) { return place; }, share_of(contested_keys(params, row)),
      chunk.scores + int64_t{blockIdx.x} * chunk.pitch);
}

}  // namespace cubind::attention::indexer
