// Widens the weights of a skinny product in registers.
#pragma once

#include "cubind/device/math.cuh"
#include "cubind/device/mma.cuh"
#include "cubind/ops/matmul/shared/sm90/exact.cuh"

namespace cubind::mxfp8::sm90 {

/// Widens one lane's blocks of a line of b, half a block at a time, times 2^shift.
///
/// An element's bits go to the same fields of bf16, as they are, and one product makes up for both the bias and the
/// scale. That takes the NaN of E4M3 for a number, so the line remembers it.
template <Format kFormat>
class Widener {
 public:
  /// The least that makes the format's smallest value a normal bf16.
  static constexpr int kUsualShift = traits_of(kFormat).bias + traits_of(kFormat).mantissa_bits;

  __device__ __forceinline__ int shift() const { return shift_; }
  __device__ __forceinline__ bool needs_rescale(int code) const { return code == 0 || code + shift_ > kHighestAtOnce; }

  /// All lanes call it for a step that needs a rescale, before they widen it. Gives the factor for the sums so far.
  __device__ __forceinline__ float make_room(int code) {
    if (code == 255) nan_ = kSigns;
    int highest = code % 255;
    for (int distance = 1; distance < 4; distance *= 2) {
      highest = max(highest, __shfl_xor_sync(kWholeWarp, highest, distance));
    }
    const int drop = max(highest + shift_ - kTopCode, 0);
    shift_ -= drop;
    return power_of_two(-drop);
  }

  /// Into every second one of `pairs`.
  __device__ __forceinline__ void widen(Words<4> bytes, int code, uint32_t* pairs) {
    constexpr int kShift = 7 - traits_of(kFormat).mantissa_bits;
    const uint32_t factor = (min(code + shift_, kHighestAtOnce) + 254 - kHighestAtOnce) * kExponentOfBoth;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t sign_extended = device::sign_extend_bytes(bytes.word[i / 2], i % 2);
      uint32_t pair = sign_extended << kShift & (0x8000 | 0x7F << kShift) * kBothHalves;
      // Only the exponent of infinity and NaN carries, and then fills that of bf16.
      if constexpr (kFormat == Format::kE5m2) pair |= ((pair + kExponentOfBoth) & 0x1000 * kBothHalves) * 7;
      pairs[2 * i] = multiply_bf16_pairs(pair, factor);
    }
    lowest_ = min(lowest_, static_cast<uint32_t>(code - 1));
    // Only NaN carries into its sign bit.
#pragma unroll
    for (const uint32_t word : bytes.word) nan_ |= kFormat == Format::kE4m3 ? (word + 0x01010101) ^ word : 0;
  }

  /// Makes what `widen` gave right for any code.
  __device__ __forceinline__ void rescale(Words<4> bytes, int code, uint32_t* pairs) {
    if (code == 0 && ((bytes.word[0] | bytes.word[1] | bytes.word[2] | bytes.word[3]) & ~kSigns) != 0) lowest_ = 0;
    const uint32_t factor = (clamp(code + shift_, kHighestAtOnce, kTopCode) - kHighestAtOnce + 127) * kExponentOfBoth;
#pragma unroll
    for (int i = 0; i < 8; ++i) pairs[2 * i] = multiply_bf16_pairs(pairs[2 * i], factor);
  }

  /// All lanes call these.
  __device__ __forceinline__ bool line_is_nan() const { return in_any_lane((nan_ & kSigns) != 0); }
  __device__ __forceinline__ bool line_is_lossy() const {
    return in_any_lane(static_cast<int>(lowest_) + shift_ < (shift_ < 0 ? kWholeCode : kUsualShift));
  }

 private:
  /// Of the four that share the line.
  __device__ __forceinline__ static bool in_any_lane(bool holds) {
    return (__ballot_sync(kWholeWarp, holds) >> (lane_index() & ~3) & 15) != 0;
  }

  /// Above this shifted code, bf16 cannot hold the factor.
  static constexpr int kHighestAtOnce = 127 + traits_of(kFormat).bias;
  static constexpr uint32_t kSigns = 0x80808080;
  static constexpr uint32_t kBothHalves = 0x00010001;
  static constexpr uint32_t kExponentOfBoth = kBothHalves << 7;

  int shift_ = kUsualShift;
  uint32_t lowest_ = 255;  ///< Of the codes, less 1. Blocks of zeros have code 0, and do not count.
  uint32_t nan_ = 0;       ///< Only the bits of kSigns count.
};

}  // namespace cubind::mxfp8::sm90
