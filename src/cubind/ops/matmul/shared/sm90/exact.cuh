// Keeps MXFP8 products right at scales where bf16 cannot hold an element times its scale.
//
// A line is widened times a power of two, which its sums lose again. That is 2^kLift, which makes the smallest value a
// normal bf16, less the line's drop, which keeps the largest below 2^47, so that no sum overflows. Only a line with a
// drop can lose its small values. Of such a line's sums, those that are small enough to notice are recomputed in fp64.
#pragma once

#include "cubind/device/barrier.cuh"
#include "cubind/device/fragment.cuh"
#include "cubind/device/packed.cuh"
#include "cubind/device/vector_io.cuh"
#include "cubind/formats/fp8.cuh"
#include "cubind/ops/matmul/shared/sm90/params.cuh"

namespace cubind::mxfp8::sm90 {

using namespace cubind::device;
using packed::Type;
using vector_io::Words;

inline constexpr int kLift = kLowestCode;
/// No code is higher after its line's shift.
inline constexpr int kTopCode = 158;
/// From this shifted code up, every element is 0 or at least 1, so that its products cannot underflow.
inline constexpr int kWholeCode = 143;

/// The drop that a line needs for one of its codes, which is negative for most.
__device__ __forceinline__ int drop_for(int code) { return code % 255 + kLift - kTopCode; }

/// For an exponent up to 127. It is 0 below -126.
__device__ __forceinline__ float power_of_two(int exponent) { return float_of(max(exponent + 127, 0) << 23); }

__device__ __forceinline__ float times_power_of_two(float value, int exponent) {
  return value * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1));
}

/// What widens the elements of a block.
__device__ __forceinline__ float shifted_scale(int code, int shift) {
  return code == 255 ? scale_value(code) : power_of_two(code - 127 + shift);
}

__device__ __forceinline__ bool is_lost(float element, int code, int drop) {
  const int shift = kLift - drop;
  return element != 0 && code + shift < (shift < 0 ? kWholeCode : kLowestCode);
}

/// Two elements, the first in the low byte.
__device__ __forceinline__ float2 decode_pair(unsigned short bytes, Format format) {
  return Fp16::unpack(fp8::to_fp16_pair(bytes, format));
}

/// One line of a factor, in any direction and layout.
class Line {
 public:
  __device__ __forceinline__ Line(const FactorParams& factor, int k, unsigned entry, int line)
      : factor_(factor),
        start_(factor.data_start(entry, k) + Index{line} * (factor.colwise ? 1 : k)),
        codes_(factor.scales_of(entry) + factor.code_offset(line, 0)) {}

  __device__ __forceinline__ float element(int term) const {
    return decode_pair(factor_.data[start_ + Index{term} * (factor_.colwise ? factor_.lines : 1)], factor_.format).x;
  }
  __device__ __forceinline__ int code(int term) const { return codes_[factor_.code_offset(0, term / kBlock)]; }

  __device__ __forceinline__ double value(int term) const {
    if (factor_.scales == nullptr)
      return Bf16::unpack(reinterpret_cast<const Bf16*>(factor_.data)[start_ + term].bits).x;
    return static_cast<double>(element(term)) * scale_value(code(term));
  }

 private:
  const FactorParams& factor_;
  Index start_;
  const unsigned char* codes_;
};

/// A sum of the result: a line of a, and one of b.
struct Place {
  int row;
  int column;
};

/// The states of an operand's lines in one entry of the batch. An operand that is not widened has none.
class LineStates {
 public:
  __device__ __forceinline__ LineStates(const Operand& operand, unsigned entry)
      : states_(operand.states == nullptr ? nullptr : operand.states_of(entry)), last_(operand.factor.lines - 1) {}

  __device__ __forceinline__ int shift(int line) const {
    return states_ == nullptr ? 0 : kLift - states_[min(line, last_)].drop;
  }
  __device__ __forceinline__ bool is_lossy(int line) const {
    return states_ != nullptr && states_[min(line, last_)].is_lossy != 0;
  }

 private:
  const LineState* states_;
  int last_;
};

__device__ __forceinline__ bool has_bf16_operand(const Operands& operands) {
  return operands.a.factor.scales == nullptr || operands.b.factor.scales == nullptr;
}

/// Takes the shifts out of a warp's sums over the terms from `first` up to `end`. For the sum at an index, `place_of`
/// gives its place, `shift_of` the shift of both its lines, and `is_lossy` whether either is.
template <int kCount, class PlaceOf, class ShiftOf, class IsLossy>
__device__ __forceinline__ void restore_each_sum(float (&sums)[kCount], const Operands& operands, unsigned entry,
                                                 int first, int end, PlaceOf place_of, ShiftOf shift_of,
                                                 IsLossy is_lossy) {
  // A term loses at most 2^-126 times 2^47. A bf16 operand has no such bound, and may make a sum overflow too.
  const bool is_bounded = !has_bf16_operand(operands);
  const float noticeable = static_cast<float>(end - first) * 0x1p-55F;
  float smallest = noticeable;
#pragma unroll
  for (int index = 0; index < kCount; ++index) smallest = fminf(smallest, fabsf(sums[index]));
  // This ends first, or the compilers keep each sum both before and after its shift.
  const bool any_is_small = __any_sync(kWholeWarp, smallest < noticeable);
  keep_before_wait(smallest);
#pragma unroll
  for (int index = 0; index < kCount; ++index) sums[index] = times_power_of_two(sums[index], -shift_of(index));
  if (is_bounded && !any_is_small) return;
#pragma unroll 1
  for (int index = 0; index < kCount; ++index) {
    const Place own = place_of(index);
    const bool exists = own.row < operands.a.factor.lines && own.column < operands.b.factor.lines;
    const bool may_lose = exists && is_lossy(index);
    if (is_bounded && !__any_sync(kWholeWarp, may_lose)) continue;
    // Registers cannot be indexed.
    float size = 0;
#pragma unroll
    for (int at = 0; at < kCount; ++at) size = at == index ? fabsf(sums[at]) : size;
    const bool wanted = is_bounded ? may_lose && size < times_power_of_two(noticeable, -shift_of(index))
                                   : may_lose || (exists && !(size < infinity()));
    uint32_t lanes = __ballot_sync(kWholeWarp, wanted);
    if (lanes == 0) continue;
    float exact = 0;
#pragma unroll 1
    for (; lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const Line a(operands.a.factor, operands.k, entry, __shfl_sync(kWholeWarp, own.row, lane));
      const Line b(operands.b.factor, operands.k, entry, __shfl_sync(kWholeWarp, own.column, lane));
      double sum = 0;
#pragma unroll 1
      for (uint32_t term = first + lane_index(); term < end; term += 32) sum += a.value(term) * b.value(term);
      sum = sum_of_lanes<32>(sum);
      if (lane_index() == lane) exact = static_cast<float>(sum);
    }
#pragma unroll
    for (int at = 0; at < kCount; ++at) sums[at] = wanted && at == index ? exact : sums[at];
  }
}

/// For a large product whose `extremes` are not 0, and whose operands were therefore widened with shifts.
template <int kCount, class PlaceOf>
__device__ __forceinline__ void restore_sums(float (&sums)[kCount], const Operands& operands, int extremes,
                                             unsigned entry, PlaceOf place_of) {
  const bool has_bf16 = has_bf16_operand(operands);
  float total = 0;
  if (has_bf16) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) total += sums[index];
  }
  if (extremes == kHasTinyCodes && __all_sync(kWholeWarp, fabsf(total) < infinity())) {
    const float factor = power_of_two(has_bf16 ? -kLift : -2 * kLift);
#pragma unroll
    for (int index = 0; index < kCount; ++index) sums[index] *= factor;
    return;
  }
  const LineStates a(operands.a, entry);
  const LineStates b(operands.b, entry);
  restore_each_sum(
      sums, operands, entry, 0, operands.k, place_of,
      [&](int index) { return a.shift(place_of(index).row) + b.shift(place_of(index).column); },
      [&](int index) { return a.is_lossy(place_of(index).row) || b.is_lossy(place_of(index).column); });
}

/// Restores the fragments of a large product, where that is needed.
class Restorer {
 public:
  __device__ __forceinline__ explicit Restorer(const Widening& widening)
      : operands_(widening.operands),
        extremes_(widening.extremes == nullptr ? 0 : __shfl_sync(kWholeWarp, *widening.extremes, 0)) {}

  template <int kCount>
  __device__ __forceinline__ void operator()(unsigned entry, int row, int column, float (&sums)[kCount]) const {
    if (extremes_ == 0) return;
    restore_sums(sums, operands_, extremes_, entry, [&](int index) {
      return Place{row + fragment_row() + index / 2 % 2 * 8, column + fragment_column() + index / 4 * 8 + index % 2};
    });
    __syncwarp();
  }

 private:
  const Operands& operands_;
  int extremes_;
};

}  // namespace cubind::mxfp8::sm90
