#include "cubind/ops/attention/shared/function/derivative.h"

#include <algorithm>
#include <numbers>

namespace cubind::attention::ir {
namespace {

/// What the operand at `place` of the node `id` gets of that node's `adjoint`.
Id share_of(Program& program, Id id, size_t place, Id adjoint) {
  using enum Kind;
  const Node node = program[id];
  const Id x = node.operands.front();
  const Id y = node.operands.back();
  const Id zero = program.real(0);
  const Id one = program.real(1);
  const auto of = [&](Kind kind, auto... operands) { return program.apply(kind, {operands...}); };
  const auto times = [&](Id factor) { return of(kMul, adjoint, factor); };
  const Id ln2 = program.real(std::numbers::ln2_v<float>);
  switch (node.kind) {
    case kExp: return times(id);
    case kExp2: return of(kMul, times(ln2), id);
    case kLog: return of(kDiv, adjoint, x);
    case kLog2: return of(kDiv, of(kDiv, adjoint, ln2), x);
    case kTanh: return times(of(kSub, one, of(kMul, id, id)));
    case kSigmoid: return times(of(kMul, id, of(kSub, one, id)));
    case kErf:
      return of(kMul, times(program.real(2 * std::numbers::inv_sqrtpi_v<float>)), of(kExp, of(kNeg, of(kMul, x, x))));
    case kSqrt: return of(kDiv, times(program.real(0.5F)), id);
    case kSin: return times(of(kCos, x));
    case kCos: return of(kNeg, times(of(kSin, x)));
    case kDiv: return of(kDiv, place == 0 ? adjoint : of(kNeg, times(id)), y);
    case kPow:
      if (place == 0) return of(kSelect, of(kEq, y, zero), zero, times(of(kMul, y, of(kPow, x, of(kSub, y, one)))));
      return of(kSelect, of(kEq, x, zero), zero, times(of(kMul, id, of(kLog, x))));
    case kNeg: return of(kNeg, adjoint);
    case kAbs: return of(kSelect, of(kLt, x, zero), of(kNeg, adjoint), of(kSelect, of(kEq, x, zero), zero, adjoint));
    case kRoundBf16:
    case kRoundFp16:
    case kAdd: return adjoint;
    case kSub: return place == 0 ? adjoint : of(kNeg, adjoint);
    case kMul: return times(place == 0 ? y : x);
    case kMin:
    case kMax: {  // At a tie each gets half, as in the frameworks.
      const Id loses = (node.kind == kMin) == (place == 0) ? of(kLt, y, x) : of(kLt, x, y);
      return of(kSelect, loses, zero, of(kSelect, of(kEq, x, y), times(program.real(0.5F)), adjoint));
    }
    default: return place == 1 ? of(kSelect, x, adjoint, zero) : of(kSelect, x, zero, adjoint);
  }
}

bool is_flat(const Node& node) {
  return node.type != Type::kFloat || node.kind == Kind::kFloor || node.kind == Kind::kRound ||
         node.kind == Kind::kDetach;
}

}  // namespace

std::vector<Id> differentiate(Program& program, Id result, std::span<const Id> sources) {
  const std::vector<Id> needed = program.needed_by(std::span(&result, 1));
  std::vector<bool> varies(program.size());
  for (const Id source : sources) varies[source] = true;
  for (const Id id : needed) {
    const Node& node = program[id];
    if (!is_flat(node) && std::ranges::any_of(node.operands, [&](Id operand) { return varies[operand]; })) {
      varies[id] = true;
    }
  }

  std::vector<Id> adjoints(program.size(), kNone);
  if (varies[result]) adjoints[result] = program.real(1);
  for (size_t at = needed.size(); at-- > 0;) {
    const Id id = needed[at];
    const std::vector<Id> operands = program[id].operands;
    for (size_t place = 0; adjoints[id] != kNone && place < operands.size(); ++place) {
      if (!varies[operands[place]]) continue;
      const Id share = share_of(program, id, place, adjoints[id]);
      Id& sum = adjoints[operands[place]];
      sum = sum == kNone ? share : program.apply(Kind::kAdd, {sum, share});
    }
  }
  std::vector<Id> derivatives;
  derivatives.reserve(sources.size());
  for (const Id source : sources) derivatives.push_back(adjoints[source]);
  return derivatives;
}

}  // namespace cubind::attention::ir
