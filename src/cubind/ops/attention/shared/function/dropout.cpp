#include "cubind/ops/attention/shared/function/dropout.h"

#include <cmath>

namespace cubind::attention::ir {

// Each query and each key is hashed to an odd number, and the high bits of their product decide. That is the
// multiply-shift hash, so a score costs one multiplication, whichever side a kernel holds.
Id is_kept(Program& program, Id seed, const Arguments& positions, double rate) {
  using enum Kind;
  const auto with = [&](Kind kind, Id value, uint32_t constant) {
    return program.apply(kind, {value, program.integer(static_cast<int32_t>(constant))});
  };
  const auto fold = [&](Id value, uint32_t shift) { return program.apply(kXor, {value, with(kUshr, value, shift)}); };
  const auto mix = [&](Id state, Id value) {
    const Id sum = program.apply(kAdd, {with(kMul, value, 0x9E3779B1), state});
    return fold(with(kMul, fold(sum, 16), 0x85EBCA6B), 15);
  };
  const Id of_head = mix(mix(mix(program.integer(1), seed), positions.batch), positions.head);
  const auto of_token = [&](int side, Id token) {
    return with(kOr, mix(mix(of_head, program.integer(side)), token), 1);
  };
  const Id hash = program.apply(kMul, {of_token(1, positions.query), of_token(2, positions.key)});
  const double threshold = std::round(rate * 0x1p32) - 0x1p31;
  if (threshold >= 0x1p31) return program.constant(Type::kBool, 0);
  return program.apply(kLe, {program.integer(static_cast<int32_t>(threshold)), hash});
}

}  // namespace cubind::attention::ir
