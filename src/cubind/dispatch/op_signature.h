// The names of a user's op's dimensions, as in "... n, n -> ... n".
#pragma once

#include "cubind/dispatch/split.h"

namespace cubind {

/// `...` stands for any number of leading dimensions, the same in each operand that has it. Their entries do not depend
/// on each other. A name stands for one size wherever it occurs, and a number for itself. An output that
/// has `sum(...)` instead lacks those dimensions, and is the sum of what their entries give.
class OpSignature {
 public:
  /// Throws InvalidArgument if the text is no signature.
  OpSignature(std::string op, std::string text);

  /// With the given entries of this one, in that order. One may be repeated, or left out.
  [[nodiscard]] OpSignature select(const std::vector<int>& inputs, const std::vector<int>& outputs) const;
  /// The numbers of inputs and of outputs.
  [[nodiscard]] std::pair<size_t, size_t> counts() const { return {inputs_.size(), outputs_.size()}; }

  /// Sizes that are not known yet become guards. Without outputs, only the inputs are checked.
  void check(const std::vector<Operand>& inputs, const std::vector<Operand>& outputs, Guards& guards) const;

  /// One for each dimension under `...` that is not 1, for inputs that `check` has passed.
  [[nodiscard]] std::vector<Split> splits(const std::vector<Operand>& inputs) const;

  /// True if some inputs have `...`.
  [[nodiscard]] bool is_batched() const;
  /// True if some outputs have `sum(...)`. One more leading dimension would then be summed over too.
  [[nodiscard]] bool has_sums() const;
  /// The positions of the inputs without `...`.
  [[nodiscard]] std::vector<int> shared_inputs() const;

 private:
  struct Term {
    bool batched = false;
    bool summed = false;
    std::vector<std::string> dims;
  };

  [[nodiscard]] std::vector<Term> parse_side(std::string_view side) const;
  void check_leading() const;
  [[noreturn]] void refuse(std::string_view why) const;

  std::string op_;
  std::string text_;
  std::vector<Term> inputs_;
  std::vector<Term> outputs_;
};

}  // namespace cubind
