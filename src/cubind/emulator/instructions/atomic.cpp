// Atomic operations.
#include <cstring>

#include "cubind/emulator/instructions/floating.h"
#include "cubind/emulator/instructions/memory.h"

namespace cubind::emulator {

Reduction::Reduction(Decoder& decoder) {
  const int operation = decoder.take_one({"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"});
  decoder.require(operation >= 0);
  decoder.take("noftz");
  operation_ = static_cast<Operation>(operation);
}

uint64_t Reduction::combine(Type type, bool flushes, uint64_t old, uint64_t operand) const {
  if (type.is_float() && operation_ <= kMax) {
    const double a = value_of(old, type, flushes);
    const double b = value_of(operand, type, flushes);
    const uint64_t bits = round_to(type, operation_ == kAdd ? a + b : extreme_of(a, b, operation_ == kMax));
    return flushes ? flush_subnormal(bits, type) : bits;
  }
  switch (operation_) {
    case kAdd: return old + operand;
    case kMin: return type.less(operand, old) ? operand : old;
    case kMax: return type.less(old, operand) ? operand : old;
    case kAnd: return old & operand;
    case kOr: return old | operand;
    case kXor: return old ^ operand;
    case kInc: return old >= operand ? 0 : old + 1;
    case kDec: return old == 0 || old > operand ? operand : old - 1;
    case kExch: return operand;
    default: return old;
  }
}

void Reduction::apply(Type type, bool flushes, std::byte* memory, const std::byte* operands, int bytes) const {
  type.count = 1;
  const int step = type.bytes();
  for (int at = 0; at + step <= bytes; at += step) {
    uint64_t old = 0;
    uint64_t operand = 0;
    std::memcpy(&old, memory + at, step);
    std::memcpy(&operand, operands + at, step);
    const uint64_t result = combine(type, flushes, old, operand);
    std::memcpy(memory + at, &result, step);
  }
}

namespace {

/// atom gives the old value, and red does not.
template <bool kGivesOld>
Action reduce_atomically(Decoder& decoder) {
  const MemoryOrder order(decoder);
  const Reduction reduction(decoder);
  const Type type = access_type(decoder);
  decoder.require(type.bits <= 64 || reduction.compares() || reduction.overwrites());
  const int length = decoder.vector();
  constexpr size_t kFirst = kGivesOld ? 1 : 0;
  const VectorRows olds = kGivesOld ? vector_target(decoder, 0, type, length) : VectorRows{};
  const Address address = decoder.address(kFirst, decoder.space());
  const VectorRows operands = vector_source(decoder, kFirst + 1, type, length);
  const VectorRows swapped = reduction.compares() ? vector_source(decoder, kFirst + 2, type, length) : VectorRows{};
  return [=](Warp& warp) {
    if (order.releases) release_by_fence(warp, order.spans_grid);
    const Access access(warp, address.space, kWrites | kStrong | (reduction.overwrites() ? 0 : kReads));
    uint64_t at = 0;
    for (const int lane : Lanes(warp.active)) {
      const VectorBytes bytes = operands.read(warp, lane);
      const VectorBytes swap = swapped.read(warp, lane);
      at = address.in(warp, lane);
      const bool flushes = type == kF32 && window_of(to_generic(address.space, at)) != kSharedWindow;
      access.update(lane, at, operands.bytes(), [&](std::byte* data) {
        olds.write(warp, lane, data);
        if (!reduction.compares()) {
          reduction.apply(operands.type, flushes, data, bytes.data(), operands.bytes());
        } else if (std::memcmp(data, bytes.data(), operands.bytes()) == 0) {
          std::memcpy(data, swap.data(), operands.bytes());
        }
      });
    }
    if (kGivesOld) access.acquire(at, warp[olds.rows[0]][first_lane(warp.active)]);
  };
}

}  // namespace

Opcodes atomic_opcodes() { return {{"atom", reduce_atomically<true>}, {"red", reduce_atomically<false>}}; }

}  // namespace cubind::emulator
