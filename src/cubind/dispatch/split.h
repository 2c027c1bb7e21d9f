// The dimensions along which a call falls into parts that do not depend on each other.
#pragma once

#include "cubind/dispatch/call.h"

namespace cubind {

/// The axis of an input that every part needs whole.
inline constexpr int kShared = -1;

/// Cut every operand along its axis into `parts` equal pieces. Then any run of consecutive pieces is a valid call, and
/// gives the same pieces of the outputs.
struct Split {
  Expr parts;
  std::vector<int> axes;  ///< Of the inputs, then the outputs.
};

/// A Split as an op declares it. It is dropped, which costs communication but changes no result, unless it names every
/// operand of the call and `parts` divides each axis. An input whose axis has size 1 is shared.
struct NamedSplit {
  Expr parts;
  /// May also name optional operands that the call leaves out.
  std::map<std::string, int, std::less<>> axes;
};

/// The splits that hold for these operands, in the order given.
std::vector<Split> resolve_splits(const std::vector<NamedSplit>& declared, const std::vector<Operand>& inputs,
                                  const std::vector<Operand>& outputs);

/// The split along an axis at which every operand has the same batch dimension.
NamedSplit batch_split(int axis, const std::vector<Operand>& inputs, const std::vector<Operand>& outputs);

}  // namespace cubind
