#include "cubind/plan/trace.h"

#include "cubind/base/error.h"

namespace cubind {

Expr Trace::add_input(int64_t value) {
  terms_.push_back({.kind = Expr::Kind::kDim, .left = input_count_++, .value = value});
  return term(static_cast<int>(terms_.size()) - 1);
}

Expr Trace::term(int index) {
  const std::scoped_lock lock(mutex_);
  const Term& found = terms_.at(index);
  return Expr::traced(shared_from_this(), index, found.value);
}

void Trace::close() {
  is_open_ = false;
  indices_.clear();
}

int Trace::index_of(const Expr& expr) {
  if (expr.kind() == Expr::Kind::kTraced) return expr.term();
  const auto [found, is_new] = indices_.try_emplace({Expr::Kind::kConstant, expr.value_, 0}, terms_.size());
  if (is_new) terms_.push_back({.kind = Expr::Kind::kConstant, .value = expr.value_});
  return found->second;
}

Expr Trace::combine(Expr::Kind kind, const Expr& left, const Expr& right) {
  const int64_t value = Expr::apply(kind, left.value_, right.value_);
  const std::scoped_lock lock(mutex_);
  const int first = index_of(left);
  const int second = index_of(right);
  const auto [found, is_new] = indices_.try_emplace({kind, first, second}, terms_.size());
  if (is_new) {
    using enum Expr::Kind;
    const bool joins_truths = (kind == kMin || kind == kMax) && left.is_truth_value() && right.is_truth_value();
    const bool is_truth = kind == kEqual || kind == kLess || joins_truths;
    terms_.push_back({.kind = kind, .is_truth_value = is_truth, .left = first, .right = second, .value = value});
  }
  return Expr::traced(shared_from_this(), found->second, value);
}

void Trace::pin(int index) {
  const std::scoped_lock lock(mutex_);
  terms_[index].is_pinned = true;
}

bool Trace::is_pinned(int index) {
  const std::scoped_lock lock(mutex_);
  return terms_[index].is_pinned;
}

std::optional<std::vector<int64_t>> Trace::replay(std::span<const int64_t> inputs) const {
  if (std::ssize(inputs) != input_count_) return std::nullopt;
  std::vector<int64_t> values;
  values.reserve(terms_.size());
  try {
    for (const Term& each : terms_) {
      int64_t value = each.value;
      if (each.kind == Expr::Kind::kDim) {
        value = inputs[each.left];
      } else if (each.kind != Expr::Kind::kConstant) {
        value = Expr::apply(each.kind, values[each.left], values[each.right]);
      }
      if (each.is_pinned && value != each.value) return std::nullopt;
      values.push_back(value);
    }
  } catch (const InvalidArgument&) {
    return std::nullopt;  // An overflow or a division by zero, which planning will report if it comes to that.
  }
  return values;
}

}  // namespace cubind
