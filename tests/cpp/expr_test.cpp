#include <cmath>
#include <random>

#include "fixtures.h"

namespace cubind {
namespace {

using Kind = Expr::Kind;

/// An expression, and its value by plain arithmetic. It has none if it divides by zero.
struct Sample {
  Expr expr;
  std::optional<int64_t> value;
};

/// The values stay small enough for a double to be exact.
std::optional<int64_t> by_definition(Kind kind, double left, double right) {
  if (right == 0 && kind >= Kind::kDivide && kind <= Kind::kCeilDivide) return std::nullopt;
  switch (kind) {
    case Kind::kAdd: return left + right;
    case Kind::kSubtract: return left - right;
    case Kind::kMultiply: return left * right;
    case Kind::kDivide: return std::floor(left / right);
    case Kind::kRemainder: return left - right * std::floor(left / right);
    case Kind::kCeilDivide: return std::ceil(left / right);
    case Kind::kMin: return std::min(left, right);
    case Kind::kMax: return std::max(left, right);
    case Kind::kEqual: return left == right;
    default: return left < right;
  }
}

class ExprTest : public testing::Test {
 protected:
  int pick(int lowest, int highest) { return std::uniform_int_distribution(lowest, highest)(random); }

  Sample sample(int depth) {
    if (depth == 0 || pick(0, 5) == 0) {
      const int leaf = pick(0, 4);
      if (leaf < 2) return {Expr::dim(0, leaf), sizes.at(leaf)};
      const int constant = pick(-2, 4);
      return leaf == 2 ? Sample{Expr::sm_count(), bindings.sm_count} : Sample{constant, constant};
    }
    while (true) {
      const Sample left = sample(depth - 1);
      const Sample right = sample(depth - 1);
      const auto kind = static_cast<Kind>(pick(static_cast<int>(Kind::kAdd), static_cast<int>(Kind::kLess)));
      const auto value = by_definition(kind, static_cast<double>(*left.value), static_cast<double>(*right.value));
      if (value) return {Expr::binary(kind, left.expr, right.expr), value};
    }
  }

  std::mt19937 random{7};
  std::array<int64_t, 2> sizes{};
  std::array<std::span<const int64_t>, 1> shapes = {sizes};
  Bindings bindings = {.shapes = shapes, .sm_count = 6};
  const Expr n = Expr::dim(0, 0);
};

TEST_F(ExprTest, FoldingAndStoringKeepTheValue) {
  constexpr Format kFormat = {.magic = "test", .version = 1, .title = "expression"};
  for (int trial = 0; trial < 5000; ++trial) {
    sizes = {pick(0, 9), pick(0, 9)};
    const auto [expr, value] = sample(4);
    ASSERT_EQ(expr.evaluate(bindings), value) << expr;
    ArchiveWriter out(kFormat);
    expr.write(out);
    const std::string bytes = std::move(out).finish();
    ArchiveReader in(kFormat, bytes);
    ASSERT_TRUE(Expr::read(in).same_as(expr)) << expr;
  }
}

TEST_F(ExprTest, ConditionsFollowLogic) {
  for (int trial = 0; trial < 2000; ++trial) {
    sizes = {pick(0, 3), pick(0, 3)};
    const Sample a = sample(2);
    const Sample b = sample(2);
    const Condition p(a.expr);
    const Condition q(b.expr);
    const std::vector<std::pair<Condition, bool>> cases = {{a.expr <= b.expr, a.value <= b.value},
                                                           {a.expr >= b.expr, a.value >= b.value},
                                                           {a.expr > b.expr, a.value > b.value},
                                                           {a.expr != b.expr, a.value != b.value},
                                                           {p & q, a.value != 0 && b.value != 0},
                                                           {p | q, a.value != 0 || b.value != 0},
                                                           {!p, a.value == 0}};
    for (const auto& [condition, truth] : cases) ASSERT_EQ(condition.value().evaluate(bindings), truth) << trial;
    ASSERT_EQ(select(p, b.expr, 9).evaluate(bindings), a.value != 0 ? b.value : 9);
  }
}

TEST_F(ExprTest, WhatHoldsForEverySizeIsKnown) {
  EXPECT_TRUE((n * 128 % 32 == 0).surely());
  EXPECT_TRUE((n + 1 == n + 1).surely());
  EXPECT_EQ((n * 0).known(), 0);
  EXPECT_FALSE((n * 16 % 32).known());
}

TEST_F(ExprTest, OverflowAndDivisionByZeroAreErrors) {
  sizes = {INT64_MAX, 0};
  for (const Expr& expr : {n + 1, n * 2, 0 - n - 2, (0 - n - 1) / -1}) {
    EXPECT_TRUE(throws("overflows 64 bits", [&] { static_cast<void>(expr.evaluate(bindings)); })) << expr;
  }
  EXPECT_EQ(ceil_div(n, 2).evaluate(bindings), int64_t{1} << 62);
  EXPECT_TRUE(throws("division by zero", [&] { static_cast<void>((n % Expr::dim(0, 1)).evaluate(bindings)); }));
}

TEST_F(ExprTest, DepthAndSizeAreLimited) {
  Expr deep = n;
  Expr wide = n;
  EXPECT_TRUE(throws("this one has 65", [&] {
    while (true) deep = deep + 1;
  }));
  EXPECT_TRUE(throws("4096 terms", [&] {
    while (true) wide = wide + wide;
  }));
}

TEST_F(ExprTest, AGuardIsCheckedAsSoonAsItCanBe) {
  Guards guards("op");
  guards.require(Expr(8) % 4 == 0, "holds");
  EXPECT_TRUE(guards.pending().empty());
  EXPECT_TRUE(throws("op: fails (k = 7)", [&] { guards.require(Expr(7) % 4 == 0, "fails", {{"k", 7}}); }));
  guards.require(n % 4 == 0, "needs fours", {{"n", n}, {"half", n / 2}});
  sizes[0] = 8;
  guards.check(bindings);
  sizes[0] = 6;
  EXPECT_TRUE(throws("op: needs fours (n = 6, half = 3)", [&] { guards.check(bindings); }));
}

}  // namespace
}  // namespace cubind
