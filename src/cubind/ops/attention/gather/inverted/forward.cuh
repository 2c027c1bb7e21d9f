// The forward pass over inverted lists. Each pair of a query and a tile of keys leaves its own normalized result, and a
// second kernel merges those of each query in the order of its list. So the order of the sort does not show.
#pragma once

#include "cubind/ops/attention/gather/inverted/run.cuh"
#include "cubind/ops/attention/gather/results.cuh"

namespace cubind::attention::gather {

struct InvertedForwardSmem {
  Tile<Element, 64, kDim> q, k;
  Tile<Element, 64, kValueDim> v;
  RunSmem run;
};
static_assert(sizeof(InvertedForwardSmem) <= Inversion::smem_bytes);

/// Where a head of a pair lies among the Pieces.
__device__ __forceinline__ int64_t piece_of(const Params& params, const Tables& tables, const Pieces& pieces, int table,
                                            int pair, int head) {
  return (int64_t{table - pieces.first_table} * tables.chunk * tables.list_tiles.value + pair) * params.group_heads +
         head;
}

template <int kThreads = kWarpgroupThreads>
__global__ void __launch_bounds__(kThreads, 3)
    inverted_forward(const __grid_constant__ Params params, const __grid_constant__ Tables tables,
                     const Pieces pieces) {
  InvertedForwardSmem& smem = dynamic_smem<InvertedForwardSmem>();
  const Run run(params, tables, pieces.first_table, smem.run);
  if (run.steps() <= 0) return;
  const auto load_queries = [&](int step) {
    Rows(row_in<kDim>(params.q, run.query_row(step, Rows::own_row()))).copy<kDim / kPanelColumns>(smem.q, 0);
  };
  load_queries(0);
  run.load_keys(0, smem.k, smem.v);
#pragma unroll 1
  for (int step = 0; step < run.steps(); ++step) {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    float scores[32];
    start_product<Element, kDim, false>(scores, rows_of(smem.q), rows_of(smem.k));
    await_products<0>(scores);
    __syncthreads();
    const bool goes_on = step + 1 < run.steps();
    if (goes_on) load_queries(step + 1);
    run.score(step, scores);
    Softmax softmax;
    softmax.follow(scores, params.rule.exp2_scale);
    softmax.weigh(scores, params.rule.exp2_scale);
    uint32_t weights[16];
    pack_fragment<Element>(weights, scores);
    float sums[kValueDim / 2];
    start_product<Element, 64, false>(sums, weights, columns_of(smem.v));
    await_products<0>(sums);
    if (goes_on && run.ends_tile(step)) {
      __syncthreads();
      run.load_keys(step + 1, smem.k, smem.v);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int place = fragment_row() + 8 * half;
      const int pair = run.pair(step, place);
      const int64_t piece = piece_of(params, tables, pieces, run.table(), pair, place % kQueryRows);
      const float2 weight = softmax.weight(half);
      store_row(pair < 0 ? nullptr : static_cast<Element*>(pieces.values) + piece * kValueDim, sums, half,
                weight.y == 0 ? 0 : fast_reciprocal(weight.y));
      if (pair >= 0 && fragment_column() == 0) pieces.weights[piece] = weight;
    }
    __syncwarp();
  }
}

/// One block for each query of each table. It finds each row's reference first, since Partials would take too many
/// registers to keep DRAM busy.
template <int kItems = kValueDim / 8, int kInFlight = 8>
__global__ void __launch_bounds__(kRowwiseThreads, 3)
    merge_pieces(const __grid_constant__ Params params, const __grid_constant__ Tables tables, const Pieces pieces,
                 const Results results) {
  const int index = pieces.first_table + blockIdx.x / tables.chunk;
  const int query = blockIdx.x % tables.chunk;
  const Table table(params, tables, index);
  if (table.first_token + query >= params.q_len) return;
  const int group = table.group(params, query);
  const int list_tiles = tables.list_tiles.value;
  const KeyList list(params, group);
  uint64_t written = 0;
  for (int first = 0; first < list_tiles; first += 32) {
    written |= uint64_t{__ballot_sync(kWholeWarp, first_key(list, first + lane_index()) >= 0)} << first;
  }
  for (uint32_t at = threadIdx.x; at < params.group_heads * kItems; at += kRowwiseThreads) {
    const int64_t first = piece_of(params, tables, pieces, index, query * list_tiles, at / kItems);
    const auto weight_of = [&](int place) {
      return (written >> place & 1) != 0 ? __ldg(pieces.weights + first + place * params.group_heads)
                                         : Partial{}.weight;
    };
    float2 whole = Partial{}.weight;
#pragma unroll 8
    for (int place = 0; place < list_tiles; ++place) whole.x = fmaxf(whole.x, weight_of(place).x);
    const uint4* values = static_cast<const uint4*>(pieces.values) + first * kItems + at % kItems;
    float sums[8] = {};
    for (int start = 0; start < list_tiles; start += kInFlight) {
      uint4 eights[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        eights[i] =
            (written >> (start + i) & 1) != 0 ? __ldcs(values + (start + i) * params.group_heads * kItems) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float2 weight = weight_of(start + i);
        const float factor = fast_exp2(weight.x - whole.x) * weight.y;
        const uint32_t pairs[4] = {eights[i].x, eights[i].y, eights[i].z, eights[i].w};
        whole.y += factor;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          sums[2 * j] += factor * Element::unpack(pairs[j]).x;
          sums[2 * j + 1] += factor * Element::unpack(pairs[j]).y;
        }
      }
    }
    const int row = row_of(params, group, at / kItems);
    const float scale = finish_row(params, results, row, whole, at % kItems == 0);
    const auto pair = [&](int j) { return Element::pack(sums[2 * j] * scale, sums[2 * j + 1] * scale); };
    static_cast<uint4*>(results.out)[int64_t{row} * kItems + at % kItems] = {pair(0), pair(1), pair(2), pair(3)};
  }
}

}  // namespace cubind::attention::gather
