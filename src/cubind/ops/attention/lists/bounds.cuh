// Interval arithmetic on the integers and bools of a Program, for the host and the device.
#pragma once

#include "cubind/ops/attention/shared/function/scalar.cuh"

namespace cubind::attention::ir {

/// Both ends are included. A bool is 0 or 1. A long saturates, so for one the ends of int stand for no bound.
struct Bounds {
  int low, high;
};

CUBIND_HOST_DEVICE Bounds unbounded(bool is_bool) {
  return is_bool ? Bounds{0, 1} : Bounds{-0x7FFFFFFF - 1, 0x7FFFFFFF};
}
CUBIND_HOST_DEVICE Bounds hull(Bounds x, Bounds y) { return {min_(x.low, y.low), max_(x.high, y.high)}; }

/// Between two values in either order. If one would wrap around, anything can come of it.
CUBIND_HOST_DEVICE Bounds between(long long x, long long y) {
  const Bounds narrow = {static_cast<int>(x), static_cast<int>(y)};
  return narrow.low == x && narrow.high == y ? hull(narrow, {narrow.high, narrow.low}) : unbounded(false);
}

CUBIND_HOST_DEVICE Bounds truth(bool surely, bool possibly) { return {to_int_(surely), to_int_(possibly)}; }

/// Holds every result of `kind` for operands within x, y and z. `is_bool` is for the result.
CUBIND_HOST_DEVICE Bounds bound(Kind kind, bool is_bool, Bounds x, Bounds y = {}, Bounds z = {}) {
  const long long low = x.low;
  const long long high = x.high;
  const bool overlap = x.low <= y.high && y.low <= x.high;
  const bool are_same = x.low == y.high && y.low == x.high;
  if (is_bool)
    kind = kind == Kind::kAnd ? Kind::kMin : kind == Kind::kOr ? Kind::kMax : kind == Kind::kXor ? Kind::kNe : kind;
  switch (kind) {
    case Kind::kNeg: return between(-low, -high);
    case Kind::kAbs: return low >= 0 ? x : between(high < 0 ? -high : 0, high > -low ? high : -low);
    case Kind::kAdd: return between(low + y.low, high + y.high);
    case Kind::kSub: return between(low - y.high, high - y.low);
    case Kind::kMul: return hull(between(low * y.low, low * y.high), between(high * y.low, high * y.high));
    case Kind::kMin: return {min_(x.low, y.low), min_(x.high, y.high)};
    case Kind::kMax: return {max_(x.low, y.low), max_(x.high, y.high)};
    case Kind::kLt: return truth(x.high < y.low, x.low < y.high);
    case Kind::kLe: return truth(x.high <= y.low, x.low <= y.high);
    case Kind::kEq: return truth(are_same, overlap);
    case Kind::kNe: return truth(!overlap, !are_same);
    case Kind::kNot: return is_bool ? Bounds{1 - x.high, 1 - x.low} : Bounds{~x.high, ~x.low};
    case Kind::kToInt:
    case Kind::kToLong: return x;
    case Kind::kSelect: return x.low != 0 ? y : x.high == 0 ? z : hull(y, z);
    case Kind::kFloorDiv:
      if (y.low <= 0) break;
      return hull(between(floor_div_(x.low, y.low), floor_div_(x.low, y.high)),
                  between(floor_div_(x.high, y.low), floor_div_(x.high, y.high)));
    case Kind::kMod:
      if (y.low <= 0) break;
      if (y.low != y.high || floor_div_(x.low, y.low) != floor_div_(x.high, y.low)) return {0, y.high - 1};
      return {mod_(x.low, y.low), mod_(x.high, y.low)};
    case Kind::kShr:
      if (y.low != y.high) break;
      return {shr_(x.low, y.low), shr_(x.high, y.low)};
    default: break;
  }
  return unbounded(is_bool);
}

CUBIND_HOST_DEVICE int saturated(long x) {
  const Bounds all = unbounded(false);
  return static_cast<int>(x < all.low ? all.low : x > all.high ? all.high : x);
}

/// The same for operands that are longs.
CUBIND_HOST_DEVICE Bounds bound_longs(Kind kind, bool is_bool, Bounds x, Bounds y = {}, Bounds z = {}) {
  const Bounds all = hull(x, hull(y, z));
  const bool saturates = all.low == unbounded(false).low || all.high == unbounded(false).high;
  return saturates ? unbounded(is_bool) : bound(kind, is_bool, x, y, z);
}

/// Of query - key, for the tokens of two blocks. A last block that is not full gets wider bounds than it needs.
CUBIND_HOST_DEVICE Bounds diagonals_of(int q_block, int kv_block, int block_size) {
  return {(q_block - kv_block - 1) * block_size + 1, (q_block - kv_block + 1) * block_size - 1};
}

}  // namespace cubind::attention::ir
