// The kernel of the MLA projection. A tile is one head. The math warpgroups round it to bf16 and hand it to a third
// warpgroup, which applies RoPE and quantizes it while they sum the next.
#pragma once

#include "cubind/ops/matmul/projection/params.cuh"
#include "cubind/ops/matmul/shared/gemm/mainloop.cuh"
#include "cubind/ops/matmul/shared/sm90/exact.cuh"

namespace cubind::mxfp8::sm90 {

/// Needs no branch, so the arithmetic of several stores is interleaved. L2 evicts these words first.
__device__ __forceinline__ void stream_out_if(bool wanted, void* to, uint2 words) {
  asm volatile("{.reg .pred wanted; setp.ne.b32 wanted, %3, 0; @wanted st.global.cs.v2.b32 [%0], {%1, %2};}" ::"l"(to),
               "r"(words.x), "r"(words.y), "r"(static_cast<int>(wanted)));
}

__device__ __forceinline__ void store_if(bool wanted, unsigned char* to, int byte) {
  asm volatile("{.reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted st.global.u8 [%0], %1;}" ::"l"(to), "r"(byte),
               "r"(static_cast<int>(wanted)));
}

using HeadTile = Tile<Bf16, gemm::kTileRows, kHeadFeatures>;

struct Corner {
  unsigned entry;
  int row;
  int column;
};

/// A warp's 32 rows of one panel. A thread has 8 columns of every fourth row.
class Patch {
 public:
  static constexpr int kRows = 8;

  __device__ __forceinline__ static int row(int index) {
    return threadIdx.x / 32 % 4 * kBlock + lane_index() / 8 + 4 * index;
  }
  __device__ __forceinline__ static int chunk() { return lane_index() % 8; }

  __device__ __forceinline__ void read(const HeadTile& y, int panel) {
#pragma unroll
    for (int index = 0; index < kRows; ++index) {
      const Words<4> words = chunk_of(y, panel, row(index), chunk());
#pragma unroll
      for (int i = 0; i < 8; ++i) values_[index][i] = packed::element<Type::kBf16>(words.word, i);
    }
  }

  /// The last panel. Its low half is u cos - z sin and its high half z cos + u sin, both of the same pairs (u, z).
  /// A row past the last token comes out as 0 or NaN, and neither counts for a scale.
  template <Type kTable>
  __device__ __forceinline__ void read_with_rope(const HeadTile& y, const HeadParams& params, Corner corner, int t) {
    constexpr uint32_t kLowAsFloat = 0x1044;
    constexpr uint32_t kHighAsFloat = 0x3244;
    const bool is_low = chunk() < 4;
    const auto start_of = [&](const Table& table) {
      return table.batch.matrix(corner.entry) * t * kRotaryFeatures + 8 * chunk();
    };
    const Index cos_start = start_of(params.cos);
    const Index sin_start = start_of(params.sin);
#pragma unroll
    for (int index = 0; index < kRows; ++index) {
      const Index token = min(corner.row + row(index), t - 1);
      const auto cos = load_table<kTable>(params.cos, cos_start + token * kRotaryFeatures);
      const auto sin = load_table<kTable>(params.sin, sin_start + token * kRotaryFeatures);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Words<4> pairs = chunk_of(y, HeadTile::kPanels - 1, row(index), chunk() % 4 * 2 + half);
#pragma unroll
        for (int i = 4 * half; i < 4 * half + 4; ++i) {
          const uint32_t pair = pairs.word[i % 4] ^ (is_low ? 0x80000000 : 0);
          const float own = __uint_as_float(__byte_perm(pair, 0, is_low ? kLowAsFloat : kHighAsFloat));
          const float other = __uint_as_float(__byte_perm(pair, 0, is_low ? kHighAsFloat : kLowAsFloat));
          values_[index][i] = own * packed::element<kTable>(cos.word, i) + other * packed::element<kTable>(sin.word, i);
        }
      }
    }
  }

  /// `corner.column` is that of the panel.
  __device__ __forceinline__ void quantize(const HeadParams& params, Corner corner, int t, uint32_t n) const {
    const int column = corner.column + 8 * chunk();
    const int first_row = corner.row + row(0);
    float column_factors[8];
    uint32_t column_codes[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float largest = 0;
#pragma unroll
      for (const auto& values : values_) largest = fmaxf(largest, fabsf(values[i]));
      largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, 8));
      const int code = scale_code(fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, 16)), Format::kE4m3);
      column_factors[i] = inverse_scale(code);
      column_codes[i / 4] |= code << 8 * (i % 4);
    }
    const Index block = Index{corner.entry} * ceil_div(t, kBlock) + first_row / kBlock;
    stream_out_if(lane_index() < 8 && first_row < t, params.column_scales + block * n + column,
                  uint2{column_codes[0], column_codes[1]});

    const uint64_t first = (Index{corner.entry} * t + first_row) * n + column;
    unsigned char* row_data = params.row_data + first;
    unsigned char* column_data = params.column_data + first;
    unsigned char* row_scales = params.row_scales + first / kBlock;
#pragma unroll
    for (int index = 0; index < kRows; ++index) {
      float largest = 0;
#pragma unroll
      for (const float value : values_[index]) largest = fmaxf(largest, fabsf(value));
      const int code = scale_code(max_of_lanes<4>(largest), Format::kE4m3);
      const bool exists = 4 * index < t - first_row;
      const uint64_t down = uint64_t{n} * (4 * index);
      stream_out_if(exists, row_data + down, encoded(values_[index], [&](int) { return inverse_scale(code); }));
      stream_out_if(exists, column_data + down, encoded(values_[index], [&](int i) { return column_factors[i]; }));
      store_if(exists && lane_index() % 4 == 0, row_scales + uint64_t{n / kBlock} * (4 * index), code);
    }
  }

 private:
  __device__ __forceinline__ static Words<4> chunk_of(const HeadTile& y, int panel, int row, int chunk) {
    return reinterpret_cast<const Words<4>*>(y.panels[panel][row])[chunk ^ row % 8];
  }

  template <Type kTable>
  __device__ __forceinline__ static auto load_table(const Table& table, Index at) {
    constexpr int kPerWord = packed::kPerWord<kTable>;
    Words<8 / kPerWord> words;
#pragma unroll
    for (int part = 0; part < 2 / kPerWord; ++part) {
      const Words<4> some = vector_io::load<4>(static_cast<const uint32_t*>(table.data) + at / kPerWord + 4 * part);
#pragma unroll
      for (int i = 0; i < 4; ++i) words.word[4 * part + i] = some.word[i];
    }
    return words;
  }

  template <class Factor>
  __device__ __forceinline__ static uint2 encoded(const float (&values)[8], Factor factor) {
    float scaled[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) scaled[i] = values[i] * factor(i);
    return {fp8::from_floats<Format::kE4m3>(scaled), fp8::from_floats<Format::kE4m3>(scaled + 4)};
  }

  float values_[kRows][8];
};

template <class Config>
__global__ void __launch_bounds__(4 * kWarpgroupThreads, 1)
    project(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w,
            const __grid_constant__ gemm::Params params, const __grid_constant__ Widening widening,
            const __grid_constant__ HeadParams head) {
  using Mainloop = gemm::Mainloop<Config>;
  struct Smem {
    Mainloop loop;
    HeadTile y;
    ThreadRing<1> y_ring;
  };
  static_assert(sizeof(Smem) <= Config::smem_bytes, "the Plan reserves too little shared memory");
  Smem& smem = dynamic_smem<Smem>();
  if (threadIdx.x == 0) smem.y_ring.init(kWarpgroupThreads, gemm::kMathWarps * 32);
  smem.loop.start(kWarpgroupThreads);
  const int warpgroup = uniform(threadIdx.x / kWarpgroupThreads);
  RingPosition<1> at;
  if (warpgroup == 0) {
    shrink_registers<40>();
    smem.loop.produce(x, w, params);
  } else if (warpgroup < 3) {
    grow_registers<144>();
    const Restorer restore(widening);
    smem.loop.sum(params, [&](const gemm::Work& work, int row, typename Mainloop::Sums& sums) {
      restore(work.entry, row, work.column, sums);
      uint32_t pairs[kHeadFeatures / 4];
      pack_fragment<Bf16>(pairs, sums);
      smem.y_ring.wait_until_free(at);
      store_fragment(smem.y, (warpgroup - 1) * kFragmentRows, 0, pairs);
      smem.y_ring.filled(0).arrive();
      at.advance();
    });
  } else {
    grow_registers<184>();
    const int t = params.a.lines;
    smem.loop.for_each_work([&](const gemm::Work& work) {
      if (work.row_end == work.row) return;
      Corner corner{work.entry, work.row, work.column};
      smem.y_ring.take(at);
#pragma unroll 1
      for (int panel = 0; panel < HeadTile::kPanels; ++panel, corner.column += kPanelColumns) {
        Patch patch;
        if (panel < kPlainFeatures / kPanelColumns) {
          patch.read(smem.y, panel);
        } else {
          patch.read_with_rope<Type{Config::table_type}>(smem.y, head, corner, t);
          smem.y_ring.release(0);
        }
        patch.quantize(head, corner, t, params.b.lines);
      }
    });
  }
}

}  // namespace cubind::mxfp8::sm90
