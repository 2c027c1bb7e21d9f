// The projection's kernels that the build compiles. They take formats and layouts as arguments.
#include "cubind/ops/matmul/projection/params.cuh"
#include "cubind/ops/matmul/shared/portable_mainloop.cuh"

namespace cubind::mxfp8::portable {

__device__ __forceinline__ float table_value(const Table& table, Type type, Index at) {
  if (type == Type::kFp32) return __ldg(static_cast<const float*>(table.data) + at);
  const uint32_t bits = __ldg(static_cast<const unsigned short*>(table.data) + at);
  return type == Type::kBf16 ? Bf16::unpack(bits).x : Fp16::unpack(bits).x;
}

/// Rounds the sums to bf16, and applies RoPE. A panel of the tile holds all of a head's or none, and
/// threads keep to the row of their warp.
__device__ __forceinline__ void round_and_rotate(const ProjectionParams& params, const Tile& tile, Smem& smem) {
  static_assert(kPanelSide == kRotaryFeatures && kPlainFeatures % kPanelSide == 0);
  const int lane = lane_index();
  const Index t = params.product.a.lines;
  const Index cos_start = (params.head.cos.batch.matrix(tile.entry) * t + tile.row) * kRotaryFeatures + lane;
  const Index sin_start = (params.head.sin.batch.matrix(tile.entry) * t + tile.row) * kRotaryFeatures + lane;
#pragma unroll 1
  for (int column = 0; column < tile.columns; column += kPanelSide) {
    const bool is_rotary = (tile.column + column) % kHeadFeatures == kPlainFeatures;
#pragma unroll 2
    for (int row = threadIdx.x / 32; row < tile.rows; row += kThreads / 32) {
      float* panel = &smem.sums[row][column];
      const auto [u, z] = Bf16::unpack(Bf16::pack(panel[2 * lane], panel[2 * lane + 1]));
      __syncwarp();
      if (is_rotary) {
        const auto cos = [&](int at) { return table_value(params.head.cos, params.table_type, cos_start + at); };
        const auto sin = [&](int at) { return table_value(params.head.sin, params.table_type, sin_start + at); };
        const int low = row * kRotaryFeatures;
        panel[lane] = u * cos(low) - z * sin(low);
        panel[32 + lane] = z * cos(low + 32) + u * sin(low + 32);
      } else {
        *reinterpret_cast<float2*>(panel + 2 * lane) = {u, z};
      }
    }
  }
  __syncthreads();
}

/// Quantizes a block to E4M3, and gives its scale.
__device__ __forceinline__ int quantize_block(float (&values)[kBlock], Words<kBlock / 4>& bytes) {
  float largest = 0;
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, fabsf(value));
  const int code = scale_code(largest, Format::kE4m3);
  bytes = {};
#pragma unroll
  for (int i = 0; i < kBlock; ++i) {
    values[i] *= inverse_scale(code);
    if constexpr (!fp8::kHasInstructions) {
      bytes.word[i / 4] |= static_cast<unsigned>(encode(values[i], Format::kE4m3)) << 8 * (i % 4);
    } else if (i % 4 == 3) {
      bytes.word[i / 4] = fp8::from_floats<Format::kE4m3>(values + i - 3);
    }
  }
  return code;
}

/// A thread takes one block at a time: first those along rows, then those down columns.
__device__ __forceinline__ void quantize_both_ways(const ProjectionParams& params, const Tile& tile, const Smem& smem) {
  constexpr int kBlocks = kTileSide * kTileSide / kBlock;
  const Index t = params.product.a.lines;
  const Index n = params.product.b.lines;
#pragma unroll 1
  for (int index = threadIdx.x; index < 2 * kBlocks; index += kThreads) {
    const bool colwise = index >= kBlocks;
    const int line = index % kTileSide;
    const int first = index % kBlocks / kTileSide * kBlock;
    const int row = colwise ? first : line;
    const int column = colwise ? line : first;
    if (row >= tile.rows || column >= tile.columns) continue;
    float values[kBlock];
    if (colwise) {
#pragma unroll
      for (int i = 0; i < kBlock; ++i) values[i] = row + i < tile.rows ? smem.sums[row + i][column] : 0;
    } else {
#pragma unroll
      for (int i = 0; i < kBlock; i += 4) {
        const auto [x, y, z, w] = *reinterpret_cast<const float4*>(&smem.sums[row][column + i]);
        values[i] = x, values[i + 1] = y, values[i + 2] = z, values[i + 3] = w;
      }
    }
    Words<kBlock / 4> bytes;
    const int code = quantize_block(values, bytes);
    const Index at = (tile.entry * t + tile.row + row) * n + tile.column + column;
    if (colwise) {
      const Index block = Index{tile.entry} * ceil_div(t, kBlock) + (tile.row + row) / kBlock;
      params.head.column_scales[block * n + tile.column + column] = code;
#pragma unroll
      for (int i = 0; i < kBlock; ++i) {
        if (row + i < tile.rows) params.head.column_data[at + i * n] = bytes.word[i / 4] >> 8 * (i % 4);
      }
    } else {
      params.head.row_scales[at / kBlock] = code;
      *reinterpret_cast<Words<kBlock / 4>*>(params.head.row_data + at) = bytes;
    }
  }
}

template <Form kX, Form kW>
__device__ __forceinline__ void project(const ProjectionParams& params) {
  Smem& smem = dynamic_smem<Smem>();
  const Tile tile(params.product);
  sum_tile<kX, kW>(params.product, tile, smem);
  round_and_rotate(params, tile, smem);
  quantize_both_ways(params, tile, smem);
}

// A kernel is named for what x and w hold.

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    project_bf16_bf16(const __grid_constant__ ProjectionParams params) {
  project<Form::kRowsOfHalves, Form::kRowsOfHalves>(params);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    project_bf16_mxfp8(const __grid_constant__ ProjectionParams params) {
  project<Form::kRowsOfHalves, Form::kMx>(params);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    project_mxfp8_bf16(const __grid_constant__ ProjectionParams params) {
  project<Form::kMx, Form::kRowsOfHalves>(params);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    project_mxfp8_mxfp8(const __grid_constant__ ProjectionParams params) {
  project<Form::kMx, Form::kMx>(params);
}

}  // namespace cubind::mxfp8::portable
