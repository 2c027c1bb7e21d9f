// Division by a number that the Plan knows. plan/derived_arguments.h makes the argument.
#pragma once

namespace cubind::device {

/// Divides numbers below 2^31 with a multiplication, since a division would hold up a kernel's first loads.
struct Divisor {
  unsigned long long reciprocal;  ///< 2^62 / value + 1.
  unsigned value;

  __device__ unsigned quotient(unsigned dividend) const { return __umul64hi(4ULL * dividend, reciprocal); }
  __device__ unsigned remainder(unsigned dividend) const { return dividend - quotient(dividend) * value; }
};

}  // namespace cubind::device
