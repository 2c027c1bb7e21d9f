// The gate as an epilogue of the main loop in fp8, which has no registers to defer it.
#pragma once

#include "cubind/ops/matmul/grouped/rows/gate_vectors.cuh"
#include "cubind/ops/matmul/grouped/rows/tile_store.cuh"
#include "cubind/ops/matmul/grouped/sm90/panels.cuh"

namespace cubind::grouped {

/// The sums are 128 columns of u, and the same of w. It stores their block of A in fp8, and H if it is kept.
template <packed::Type kType, Activation kActivation>
__device__ __forceinline__ void store_cast_gate(Panels& panels, const TileParams& params, const gemm::Work& work,
                                                int first_row, const float (&sums)[kSide]) {
  constexpr int kVectors = 4;
  const int top = device::lane_index() / 8;
  const int first = first_row + Panels::first_row() + top;
  const auto has = [&](int vector) { return first + 4 * vector < work.row_end; };
  const int column = work.column + threadIdx.x % 8 * 8;
  int pairs[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i)
    pairs[i] = device::load_if(params.kept != nullptr && has(i), params.pairs + first + 4 * i, 0);

  unsigned a[kVectors][8];
#pragma unroll
  for (int round = 0; round < 2; ++round) {
    Panels::Words words;
    Panels::pack_round<kType, true>(words, sums, round);
    panels.put(words);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const Vector u = panels.vector(0, top + 4 * i);
      const Vector w = panels.vector(1, top + 4 * i);
      const Vector gated = gate_vector<kType>(kActivation, u, w);
#pragma unroll
      for (int word = 0; word < 4; ++word) a[i][4 * round + word] = gated.word[word];
      if (has(i)) keep_hidden(params, pairs[i], column + round * device::kPanelColumns, u, w);
    }
  }

  unsigned maxima[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) maxima[i] = largest_of_words<kType>(a[i]);
  using Scales = SharedScales<kType, 8, kVectors>;
  const Scales scales(maxima);
  if (const int own = Scales::Lanes::first(); Scales::Lanes::is_owner() && has(own)) {
    *row_at(params.result.row_scales + work.column / kSide, first + 4 * own, params.width / kSide) = scales.own.value;
  }
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const float inverse = scales.inverse(i);
    if (!has(i)) continue;
    auto* to = reinterpret_cast<Words<2>*>(row_at(params.result.row_data + column, first + 4 * i, params.width));
    to[0] = encoded<kType, 2>(a[i], inverse);
    to[8] = encoded<kType, 2>(a[i] + 4, inverse);
  }
}

}  // namespace cubind::grouped
