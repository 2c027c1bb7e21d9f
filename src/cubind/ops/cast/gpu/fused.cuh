// The fused casts that are compiled at run time: a prologue for the generated Form, and then the plain quantizer.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/cast/gpu/activation_prologue.cuh"
#include "cubind/ops/cast/gpu/norm_prologue.cuh"
#include "cubind/ops/cast/gpu/tuned.cuh"

namespace cubind::mxfp8 {

template <class Tile = TunedTile, Form kForm = generated::Form::as<Form>(), int kHalves = generated::Config::halves>
__global__ void __launch_bounds__(Tile::kThreads, generated::Config::resident_blocks)
    quantize_activation(const __grid_constant__ FusedParams params) {
  using Prologue = ActivationPrologue<Tile, kForm, kHalves>;
  __shared__ typename Prologue::Smem prologue_smem;
  constexpr int kSmems = TunedQuantizer<Tile>::kReusesSmem ? 1 : kHalves;
  __shared__ typename TunedQuantizer<Tile>::Smem smem[kSmems];
  device::let_next_kernel_start();  // In decoding, the product that follows sets itself up meanwhile.
  Options options = tuned_options();
  const Tile tile(params.cast.matrices, params.cast.groups, options.grouped);
  Prologue prologue(params, tile, prologue_smem);
  typename Prologue::Vectors results[kHalves];
  prologue(results);
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const Tile place = kHalves == 2 ? tile.in_half(half) : tile;
    const TunedQuantizer<Tile> quantizer(place, smem[half % kSmems]);
    quantizer.cast(results[half], params.cast.rows, params.cast.columns,
                   [&](const Words<4>& vector) { prologue.visit(vector); });
    prologue.end_visits();
    quantizer.finish(params.cast.rows, params.cast.columns);
  }
  if constexpr (kForm.dbias) prologue.store_sums();
}

/// Stores the prologue's results as they are, in the place of the rowwise data.
template <class Tile = TunedTile, Form kForm = generated::Form::as<Form>(), int kHalves = generated::Config::halves>
__global__ void __launch_bounds__(Tile::kThreads, generated::Config::resident_blocks)
    activation_gradient(const __grid_constant__ FusedParams params) {
  using Prologue = ActivationPrologue<Tile, kForm, kHalves>;
  __shared__ typename Prologue::Smem prologue_smem;
  __shared__ typename Tile::template Stage<4> stage;
  static_assert(kHalves == 1 || !Tile::kStaged);
  const Tile tile(params.cast.matrices);
  typename Prologue::Vectors results[kHalves];
  Prologue(params, tile, prologue_smem)(results);
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const Tile place = kHalves == 2 ? tile.in_half(half) : tile;
#pragma unroll
    for (int i = 0; i < Tile::kThreadRows; ++i) place.store(params.cast.rows.data, stage, i, results[half][i]);
  }
  if constexpr (Tile::kStaged) __syncthreads();
  tile.flush(params.cast.rows.data, stage);
}

template <class Tile = TunedTile, Form kForm = generated::Form::as<Form>(), int kCluster = generated::Config::cluster>
__global__ void __launch_bounds__(Tile::kThreads, generated::Config::resident_blocks)
    quantize_norm(const __grid_constant__ FusedParams params) {
  constexpr bool kReadTwice = generated::Options::colwise || generated::Options::block_2d;
  using Prologue = NormPrologue<Tile, kForm, kCluster, kReadTwice, packed::Type{generated::Config::gamma},
                                packed::Type{generated::Config::beta}>;
  using Fp32Quantizer = TunedQuantizer<Tile, packed::Type::kFp32>;
  __shared__ typename Prologue::Smem prologue_smem;
  __shared__ typename Fp32Quantizer::Smem smem[Tile::kTiles];
  device::let_next_kernel_start();
  Options options = tuned_options();
  const Tile tile(params.cast.matrices, params.cast.groups, options.grouped);
  Prologue normalized(params, tile, prologue_smem);
#pragma unroll 1
  for (int number = 0; number < Tile::kTiles; ++number) {
    Fp32Quantizer(tile.to_right(number), smem[number]).cast(normalized, params.cast.rows, params.cast.columns);
    // Also after the last tile, or the weights of each would stay in registers through its cast.
    if (Tile::kTiles > 1) normalized.move_to((number + 1) % Tile::kTiles);
  }
#pragma unroll
  for (int number = 0; number < Tile::kTiles; ++number) {
    Fp32Quantizer(tile.to_right(number), smem[number]).finish(params.cast.rows, params.cast.columns);
  }
}

}  // namespace cubind::mxfp8
