// How far an output may be from what is expected of it.
#pragma once

#include "cubind/dispatch/call.h"

namespace cubind {

/// Integers must be equal, and NaN and infinities in the same places. Any other element may be off by
/// `relative * |expected| + absolute`. By default it must be equal too.
struct Tolerance {
  double relative = 0;
  /// By default, `relative` times the typical magnitude near the element, since a sum that cancels keeps the rounding
  /// errors of its terms.
  std::optional<double> absolute;
  double negligible = 0;  ///< An error of at most this is never above the limit.

  /// For fp8 and its scales, in place of `relative`: how many elements may have rounded to the adjacent code.
  std::optional<int64_t> adjacent_codes;
  /// The output that has the scales of this one's blocks. One that rounds the other way doubles or halves its block.
  std::optional<size_t> scales;
  double rescaled_steps = 1;  ///< How many codes an element of such a block may be off, after that factor.
};

/// What rounding in another order may cost a computation that reads or writes this type.
double rounding_error_of(DType dtype);

// These two give a Tolerance for each output. The formats of a library op's outputs come from its declaration, by
// `call`. A user's op has no Call: its fp8 outputs are exact, and one that E8M0 follows has that as its scales.

/// Between the configs of one op. A `relative` error replaces all that follows from formats and dtypes.
std::vector<Tolerance> tuning_tolerances(const std::optional<Call>& call, std::span<const Tensor> inputs,
                                         std::span<const Tensor> outputs, std::optional<double> relative);

/// Between an op and its reference, which may round in another order even where all configs agree. The default
/// `relative` error is at least `floor`.
std::vector<Tolerance> checking_tolerances(const std::optional<Call>& call, std::span<const Tensor> outputs,
                                           std::optional<double> relative, std::optional<double> absolute,
                                           double floor);

}  // namespace cubind
