// What each kind of node computes, on the host and on the device. Every function is defined for all its arguments.
#pragma once

#include "cubind/device/parameters.cuh"

#ifndef __CUDACC__
#include <math.h>  // NOLINT(modernize-deprecated-headers): the device has these names outside std.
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
  kLoad,   ///< Its operands are a kIndex for each axis. It widens, or keeps the low half of an int64.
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
  kToFloat,
  kSelect,
};

// Each is named as its kind is in the stored form, with an underscore.
// NOLINTBEGIN(readability-identifier-naming)
#define CUBIND_SCALAR CUBIND_HOST_DEVICE inline

/// A negative index counts from the end, and then it is clamped. `size` is at least 1.
CUBIND_SCALAR int index_(int x, int size) {
  const int wrapped = x < 0 ? x + size : x;
  return wrapped < 0 ? 0 : wrapped < size ? wrapped : size - 1;
}

CUBIND_SCALAR float exp_(float x) { return expf(x); }
CUBIND_SCALAR float exp2_(float x) { return exp2f(x); }
CUBIND_SCALAR float log_(float x) { return logf(x); }
CUBIND_SCALAR float log2_(float x) { return log2f(x); }
CUBIND_SCALAR float tanh_(float x) { return tanhf(x); }
CUBIND_SCALAR float sigmoid_(float x) { return 1 / (1 + expf(-x)); }
CUBIND_SCALAR float erf_(float x) { return erff(x); }
CUBIND_SCALAR float sqrt_(float x) { return sqrtf(x); }
CUBIND_SCALAR float sin_(float x) { return sinf(x); }
CUBIND_SCALAR float cos_(float x) { return cosf(x); }
CUBIND_SCALAR float floor_(float x) { return floorf(x); }
CUBIND_SCALAR float round_(float x) { return rintf(x); }
CUBIND_SCALAR float detach_(float x) { return x; }
CUBIND_SCALAR float div_(float x, float y) { return x / y; }
CUBIND_SCALAR float pow_(float x, float y) { return powf(x, y); }

CUBIND_SCALAR float neg_(float x) { return -x; }
CUBIND_SCALAR float abs_(float x) { return fabsf(x); }
CUBIND_SCALAR float add_(float x, float y) { return x + y; }
CUBIND_SCALAR float sub_(float x, float y) { return x - y; }
CUBIND_SCALAR float mul_(float x, float y) { return x * y; }
/// NaN wins, as in the frameworks.
CUBIND_SCALAR float min_(float x, float y) { return x < y || x != x ? x : y; }
CUBIND_SCALAR float max_(float x, float y) { return x > y || x != x ? x : y; }

// Integers wrap around.
CUBIND_SCALAR int add_(int x, int y) { return static_cast<int>(static_cast<unsigned>(x) + static_cast<unsigned>(y)); }
CUBIND_SCALAR int sub_(int x, int y) { return static_cast<int>(static_cast<unsigned>(x) - static_cast<unsigned>(y)); }
CUBIND_SCALAR int mul_(int x, int y) { return static_cast<int>(static_cast<unsigned>(x) * static_cast<unsigned>(y)); }
CUBIND_SCALAR int neg_(int x) { return sub_(0, x); }
CUBIND_SCALAR int abs_(int x) { return x < 0 ? neg_(x) : x; }
CUBIND_SCALAR int min_(int x, int y) { return x < y ? x : y; }
CUBIND_SCALAR int max_(int x, int y) { return x > y ? x : y; }

/// Both round down, and give 0 for a divisor of 0.
CUBIND_SCALAR int floor_div_(int x, int y) {
  if (y == 0 || y == -1) return mul_(x, y);
  return x / y - (x % y != 0 && (x ^ y) < 0 ? 1 : 0);
}
CUBIND_SCALAR int mod_(int x, int y) { return y == 0 ? 0 : sub_(x, mul_(floor_div_(x, y), y)); }

/// A count outside 0..31 shifts every bit out.
CUBIND_SCALAR int shl_(int x, int y) { return y < 0 || y > 31 ? 0 : static_cast<int>(static_cast<unsigned>(x) << y); }
CUBIND_SCALAR int shr_(int x, int y) { return x >> (y < 0 || y > 31 ? 31 : y); }
CUBIND_SCALAR int ushr_(int x, int y) { return y < 0 || y > 31 ? 0 : static_cast<int>(static_cast<unsigned>(x) >> y); }

CUBIND_SCALAR int not_(int x) { return ~x; }
CUBIND_SCALAR int and_(int x, int y) { return x & y; }
CUBIND_SCALAR int or_(int x, int y) { return x | y; }
CUBIND_SCALAR int xor_(int x, int y) { return x ^ y; }
CUBIND_SCALAR bool not_(bool x) { return !x; }
CUBIND_SCALAR bool and_(bool x, bool y) { return x && y; }
CUBIND_SCALAR bool or_(bool x, bool y) { return x || y; }
CUBIND_SCALAR bool xor_(bool x, bool y) { return x != y; }

template <class T>
CUBIND_SCALAR bool lt_(T x, T y) {
  return x < y;
}
template <class T>
CUBIND_SCALAR bool le_(T x, T y) {
  return x <= y;
}
template <class T>
CUBIND_SCALAR bool eq_(T x, T y) {
  return x == y;
}
template <class T>
CUBIND_SCALAR bool ne_(T x, T y) {
  return x != y;
}
template <class T>
CUBIND_SCALAR T select_(bool condition, T x, T y) {
  return condition ? x : y;
}
template <class T>
CUBIND_SCALAR float to_float_(T x) {
  return static_cast<float>(x);
}

CUBIND_SCALAR int to_int_(bool x) { return x ? 1 : 0; }
/// It rounds toward 0 and saturates, and NaN gives 0, as a GPU's conversion does.
CUBIND_SCALAR int to_int_(float x) {
#ifndef __CUDACC__
  if (!(fabsf(x) < 0x1p31F)) return x > 0 ? 0x7FFFFFFF : x < 0 ? -0x7FFFFFFF - 1 : 0;
#endif
  return static_cast<int>(x);
}
// NOLINTEND(readability-identifier-naming)

}  // namespace cubind::attention::ir
