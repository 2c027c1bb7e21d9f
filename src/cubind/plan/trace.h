// Records what a planner computes from its sizes and which answers it acts on, so that its Plan serves other sizes too.
#pragma once

#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "cubind/plan/expr.h"

namespace cubind {

/// While a Trace is open its sizes pass for known ones, so a planner does just what it would for their values. Each
/// value that the planner reads is pinned. The Plan is then the very Plan of any sizes that give the same pinned
/// values. So ask `(n == 0).surely()` or `n.is(0)`, which pin a truth value, rather than `n.known() == 0`.
class Trace : public std::enable_shared_from_this<Trace> {
 public:
  /// In text a size is "{#term}", since its value there would be neither pinned nor replaced.
  static constexpr std::string_view kMark = "{#";

  /// The next of the sizes that `replay` takes.
  Expr add_input(int64_t value);
  /// What a mark stands for.
  Expr term(int index);
  /// From now on its sizes are unknown, and take their values from Bindings::traced.
  void close();

  /// The value of every term for other inputs, or nothing if a pinned one differs. The Trace must be closed.
  [[nodiscard]] std::optional<std::vector<int64_t>> replay(std::span<const int64_t> inputs) const;

 private:
  friend class Expr;

  struct Term {
    Expr::Kind kind;
    bool is_pinned;
    bool is_truth_value;
    int left;  ///< Of an input, its position.
    int right;
    int64_t value;
  };

  Expr combine(Expr::Kind kind, const Expr& left, const Expr& right);
  void pin(int index);
  [[nodiscard]] bool is_pinned(int index);
  int index_of(const Expr& expr);

  bool is_open_ = true;
  int input_count_ = 0;
  std::mutex mutex_;  ///< A planner may compile on several threads.
  std::vector<Term> terms_;
  std::map<std::tuple<Expr::Kind, int64_t, int64_t>, int> indices_;
};

}  // namespace cubind
