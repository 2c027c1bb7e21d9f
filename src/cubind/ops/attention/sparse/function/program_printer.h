// CUDA source for some roots of an ir::Program, with each node where its label says that it is to be found.
#pragma once

#include "cubind/ops/attention/shared/function/functions.h"

namespace cubind::attention {

class ProgramPrinter {
 public:
  /// A field of Outcome, and its node.
  struct Result {
    std::string field;
    ir::Id id;
  };

  /// Of a struct that derives from NoProgram.
  struct Members {
    std::string text;
    int cost = 0;  ///< Roughly, in instructions for each score.
  };

  /// `staged` is a load whose value is given, or kNone.
  explicit ProgramPrinter(const Functions& functions, ir::Id staged = ir::kNone, bool has_slow_shuffles = false)
      : functions_(functions), program_(functions.program), staged_(staged), has_slow_shuffles_(has_slow_shuffles) {}

  [[nodiscard]] Members program(const std::vector<Result>& results) const;
  [[nodiscard]] Members scatter(std::span<const Functions::Term> terms) const;
  /// Statements that return the place of a load's gradient. The query, key or diagonal that it depends on is `at`.
  [[nodiscard]] std::string return_address(ir::Id load) const;
  /// Statements that return the number of the matrix, of the array's last two axes, that a load reads.
  [[nodiscard]] std::string return_matrix(ir::Id load) const;

  /// The type in memory of a load's array.
  [[nodiscard]] std::string_view stored_type(ir::Id load) const;

 private:
  /// The label whose nodes are local variables. Those of the others are fields. Nothing means that all are local.
  using Scope = std::optional<ir::Label>;

  /// Its `of_pair` ends with `ending`, which reads the roots.
  [[nodiscard]] Members program(const std::vector<ir::Id>& roots, const std::string& ending,
                                bool ending_reads_staged) const;
  [[nodiscard]] std::vector<ir::Id> needed_by(const std::vector<ir::Id>& roots) const;
  [[nodiscard]] std::string values(ir::Label label, const std::vector<ir::Id>& nodes, const std::vector<ir::Id>& fields,
                                   bool is_linear) const;
  /// The expression of how much a node grows with its position, in nodes of the head, if that is the same everywhere.
  [[nodiscard]] std::optional<std::string> growth(ir::Id id, int depth = 0) const;
  [[nodiscard]] std::string statements(const std::vector<ir::Id>& nodes, Scope scope) const;
  [[nodiscard]] std::string expression(ir::Id id, Scope scope) const;
  [[nodiscard]] std::string arithmetic(const ir::Node& node, Scope scope) const;
  [[nodiscard]] std::string offset(const ir::Node& load, size_t axes, Scope scope) const;
  [[nodiscard]] std::string name(ir::Id id, Scope scope) const;
  /// Roughly, in instructions.
  [[nodiscard]] int cost(const std::vector<ir::Id>& nodes, ir::Label label) const;
  [[nodiscard]] bool is_shared(ir::Label label, const std::vector<ir::Id>& nodes, size_t fields) const;

  const Functions& functions_;
  const ir::Program& program_;
  ir::Id staged_;
  bool has_slow_shuffles_;
};

}  // namespace cubind::attention
