// What each kind of node computes, on the host and on the device. Every function is defined for all its arguments.
#pragma once

#include "cubind/device/parameters.cuh"

#ifdef __CUDACC__
#include "cubind/device/types.cuh"
#else
#include <math.h>  // NOLINT(modernize-deprecated-headers): the device has these names outside std.

#include "cubind/base/float16.h"
#endif

namespace cubind::attention::ir {

/// The operands of a node have one type, but for the first of kSelect.
enum class Kind : unsigned char {
  // Leaves. Batch, head, query and key count within the call's own arrays.
  kConstant,
  kScore,  ///< Scaled and capped.
  kBatch,  ///< Without the dimensions that vmap has added.
  kHead,   ///< Of the query.
  kQuery,
  kKey,
  kDiagonal,  ///< query - key.
  // Memory.
  kIndex,  ///< index_(operand, the size of the array's axis).
  kLoad,   ///< Its operands are a kIndex for each axis. It widens to 32 bits.
  // Of a float.
  kExp,
  kExp2,
  kLog,
  kLog2,
  kTanh,
  kSigmoid,
  kErf,
  kSqrt,
  kSin,
  kCos,
  kFloor,
  kRound,
  kRoundBf16,
  kRoundFp16,
  kDetach,
  kDiv,
  kPow,
  // Of floats or integers.
  kNeg,
  kAbs,
  kAdd,
  kSub,
  kMul,
  kMin,
  kMax,
  kLt,
  kLe,
  // Of integers.
  kFloorDiv,
  kMod,
  kShl,
  kShr,
  kUshr,
  // Of integers or bools.
  kNot,
  kAnd,
  kOr,
  kXor,
  // Of any type.
  kEq,
  kNe,
  kToInt,
  kToLong,
  kToFloat,
  kSelect,
};

// Each is named as its kind is in the stored form, with an underscore.
// NOLINTBEGIN(readability-identifier-naming)

/// A negative index counts from the end, and then it is clamped. `size` is at least 1.
CUBIND_HOST_DEVICE int index_(int x, int size) {
  const int wrapped = x < 0 ? x + size : x;
  return wrapped < 0 ? 0 : wrapped < size ? wrapped : size - 1;
}

CUBIND_HOST_DEVICE float exp_(float x) { return expf(x); }
CUBIND_HOST_DEVICE float exp2_(float x) { return exp2f(x); }
CUBIND_HOST_DEVICE float log_(float x) { return logf(x); }
CUBIND_HOST_DEVICE float log2_(float x) { return log2f(x); }
CUBIND_HOST_DEVICE float tanh_(float x) { return tanhf(x); }
CUBIND_HOST_DEVICE float sigmoid_(float x) { return 1 / (1 + expf(-x)); }
CUBIND_HOST_DEVICE float erf_(float x) { return erff(x); }
CUBIND_HOST_DEVICE float sqrt_(float x) { return sqrtf(x); }
CUBIND_HOST_DEVICE float sin_(float x) { return sinf(x); }
CUBIND_HOST_DEVICE float cos_(float x) { return cosf(x); }
CUBIND_HOST_DEVICE float floor_(float x) { return floorf(x); }
CUBIND_HOST_DEVICE float round_(float x) { return rintf(x); }
#ifdef __CUDACC__
CUBIND_HOST_DEVICE float round_bf16_(float x) { return device::Bf16::unpack(device::Bf16::pack(x, 0)).x; }
CUBIND_HOST_DEVICE float round_fp16_(float x) { return device::Fp16::unpack(device::Fp16::pack(x, 0)).x; }
#else
CUBIND_HOST_DEVICE float round_bf16_(float x) { return bf16_to_float(float_to_bf16(x)); }
CUBIND_HOST_DEVICE float round_fp16_(float x) { return fp16_to_float(float_to_fp16(x)); }
#endif
CUBIND_HOST_DEVICE float detach_(float x) { return x; }
CUBIND_HOST_DEVICE float div_(float x, float y) { return x / y; }
CUBIND_HOST_DEVICE float pow_(float x, float y) { return powf(x, y); }

CUBIND_HOST_DEVICE float neg_(float x) { return -x; }
CUBIND_HOST_DEVICE float abs_(float x) { return fabsf(x); }
CUBIND_HOST_DEVICE float add_(float x, float y) { return x + y; }
CUBIND_HOST_DEVICE float sub_(float x, float y) { return x - y; }
CUBIND_HOST_DEVICE float mul_(float x, float y) { return x * y; }
/// NaN wins, as in the frameworks.
CUBIND_HOST_DEVICE float min_(float x, float y) { return x < y || x != x ? x : y; }
CUBIND_HOST_DEVICE float max_(float x, float y) { return x > y || x != x ? x : y; }

/// int or long, which has 64 bits.
template <class T>
concept Integer = sizeof(T) >= 4 && requires(T x) { x % x; };

// In these types, integers wrap around.
CUBIND_HOST_DEVICE unsigned wrapping(int x) { return x; }
CUBIND_HOST_DEVICE unsigned long wrapping(long x) { return x; }

template <Integer T>
CUBIND_HOST_DEVICE T add_(T x, T y) {
  return static_cast<T>(wrapping(x) + wrapping(y));
}
template <Integer T>
CUBIND_HOST_DEVICE T sub_(T x, T y) {
  return static_cast<T>(wrapping(x) - wrapping(y));
}
template <Integer T>
CUBIND_HOST_DEVICE T mul_(T x, T y) {
  return static_cast<T>(wrapping(x) * wrapping(y));
}
template <Integer T>
CUBIND_HOST_DEVICE T neg_(T x) {
  return sub_(T{0}, x);
}
template <Integer T>
CUBIND_HOST_DEVICE T abs_(T x) {
  return x < 0 ? neg_(x) : x;
}
template <Integer T>
CUBIND_HOST_DEVICE T min_(T x, T y) {
  return x < y ? x : y;
}
template <Integer T>
CUBIND_HOST_DEVICE T max_(T x, T y) {
  return x > y ? x : y;
}

/// Both round down, and give 0 for a divisor of 0.
template <Integer T>
CUBIND_HOST_DEVICE T floor_div_(T x, T y) {
  if (y == 0 || y == -1) return mul_(x, y);
  return x / y - (x % y != 0 && (x ^ y) < 0 ? 1 : 0);
}
template <Integer T>
CUBIND_HOST_DEVICE T mod_(T x, T y) {
  return y == 0 ? 0 : sub_(x, mul_(floor_div_(x, y), y));
}

/// A count that is negative, or the width or more, shifts every bit out.
template <Integer T>
CUBIND_HOST_DEVICE T shl_(T x, T y) {
  return wrapping(y) >= 8 * sizeof(T) ? 0 : static_cast<T>(wrapping(x) << y);
}
template <Integer T>
CUBIND_HOST_DEVICE T shr_(T x, T y) {
  return x >> (wrapping(y) >= 8 * sizeof(T) ? 8 * sizeof(T) - 1 : wrapping(y));
}
template <Integer T>
CUBIND_HOST_DEVICE T ushr_(T x, T y) {
  return wrapping(y) >= 8 * sizeof(T) ? 0 : static_cast<T>(wrapping(x) >> y);
}

template <Integer T>
CUBIND_HOST_DEVICE T not_(T x) {
  return ~x;
}
template <Integer T>
CUBIND_HOST_DEVICE T and_(T x, T y) {
  return x & y;
}
template <Integer T>
CUBIND_HOST_DEVICE T or_(T x, T y) {
  return x | y;
}
template <Integer T>
CUBIND_HOST_DEVICE T xor_(T x, T y) {
  return x ^ y;
}
CUBIND_HOST_DEVICE bool not_(bool x) { return !x; }
CUBIND_HOST_DEVICE bool and_(bool x, bool y) { return x && y; }
CUBIND_HOST_DEVICE bool or_(bool x, bool y) { return x || y; }
CUBIND_HOST_DEVICE bool xor_(bool x, bool y) { return x != y; }

template <class T>
CUBIND_HOST_DEVICE bool lt_(T x, T y) {
  return x < y;
}
template <class T>
CUBIND_HOST_DEVICE bool le_(T x, T y) {
  return x <= y;
}
template <class T>
CUBIND_HOST_DEVICE bool eq_(T x, T y) {
  return x == y;
}
template <class T>
CUBIND_HOST_DEVICE bool ne_(T x, T y) {
  return x != y;
}
template <class T>
CUBIND_HOST_DEVICE T select_(bool condition, T x, T y) {
  return condition ? x : y;
}
template <class T>
CUBIND_HOST_DEVICE float to_float_(T x) {
  return static_cast<float>(x);
}

CUBIND_HOST_DEVICE int to_int_(bool x) { return x ? 1 : 0; }
/// It rounds toward 0 and saturates, and NaN gives 0, as a GPU's conversion does.
CUBIND_HOST_DEVICE int to_int_(float x) {
#ifndef __CUDACC__
  if (!(fabsf(x) < 0x1p31F)) return x > 0 ? 0x7FFFFFFF : x < 0 ? -0x7FFFFFFF - 1 : 0;
#endif
  return static_cast<int>(x);
}
/// It keeps the low half.
CUBIND_HOST_DEVICE int to_int_(long x) { return static_cast<int>(x); }

CUBIND_HOST_DEVICE long to_long_(int x) { return x; }
CUBIND_HOST_DEVICE long to_long_(float x) {
  constexpr long kHighest = 0x7FFFFFFFFFFFFFFF;
  return fabsf(x) < 0x1p63F ? static_cast<long>(x) : x > 0 ? kHighest : x < 0 ? -kHighest - 1 : 0;
}
// NOLINTEND(readability-identifier-naming)

}  // namespace cubind::attention::ir
