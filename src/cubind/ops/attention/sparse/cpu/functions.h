// What a call's functions do to one task's tiles of scores on the CPU.
#pragma once

#include "cubind/ops/attention/shared/cpu/problem.h"
#include "cubind/ops/attention/shared/function/functions.h"
#include "cubind/ops/attention/shared/function/interpreter.h"

namespace cubind::attention {

/// By array, where a task adds to its gradient. It is empty if the task adds to none.
using Sums = std::span<double* const>;

/// Runs a task for each tile of queries, and writes the arrays' gradients. Their bits do not depend on the threads.
void for_each_share_with_sums(const HostProblem& host, const Functions& functions,
                              const std::function<void(const Share&, Sums)>& task);

class TileFunctions {
 public:
  using Side = ir::Interpreter::Side;

  /// `lanes` are the tokens that the task holds.
  TileFunctions(const HostProblem& host, const Functions& functions, int64_t entry, int64_t head, Range lanes,
                Side side);

  /// Takes the logits that the fixed rules give, and leaves the final ones.
  void modify(Tile logits, Range rows);
  /// Dropout, for the weights of the last tile or their gradients.
  void drop(Tile values) const;
  /// As TileMath::to_gradients does, from the logits that the fixed rules give.
  void to_gradients(Tile logits, Tile gradients, Range rows, QueryTerms terms, Sums sums = {});

 private:
  void pull_back(Tile gradients, Range rows, Sums sums);

  const Functions& functions_;
  float softcap_;
  ir::Interpreter values_;
  ir::Interpreter slopes_;
  std::vector<Row> scores_;  ///< As the fixed rules gave them, or -inf if anything hides them.
  std::vector<Row> factors_;
};

}  // namespace cubind::attention
