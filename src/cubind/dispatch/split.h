// The dimensions along which a call falls into parts that do not depend on each other.
#pragma once

#include "cubind/dispatch/declaration.h"

namespace cubind {

/// The axis of an input that every part needs whole, or of an output that is the sum of what the parts give.
inline constexpr int kShared = -1;

/// Cut every operand along its axis into `parts` equal pieces. Then any run of consecutive pieces is a valid call, and
/// gives the same pieces of the outputs.
struct Split {
  Expr parts;
  std::vector<int> axes;  ///< Of the inputs, then the outputs.
};

/// Named axes that are cut together. An input that has none of them, or has size 1 there, is shared.
struct Independent {
  std::vector<std::string> axes;
  int unit = 1;  ///< A part has this much of the first axis.
};

/// One for each leading dimension, and then those of `declared`. One is dropped, which costs communication but changes
/// no result, unless it divides every output and each input that it cuts. With `may_sum`, outputs may lack it.
std::vector<Split> derive_splits(const Call& call, const OperandRules& operands, const Sizes& sizes,
                                 const std::vector<Independent>& declared, bool may_sum = false);

}  // namespace cubind
