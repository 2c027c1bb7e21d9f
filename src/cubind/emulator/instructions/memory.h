// What the instructions on memory share.
#pragma once

#include "cubind/emulator/access.h"
#include "cubind/emulator/decoder.h"

namespace cubind::emulator {

/// The widest access of one thread.
inline constexpr int kMaxVectorBytes = 32;
using VectorBytes = std::array<std::byte, kMaxVectorBytes>;

/// The registers of a scalar or a vector, as bytes.
struct VectorRows {
  Type type;
  std::vector<Row> rows;

  [[nodiscard]] int bytes() const { return type.bytes() * static_cast<int>(rows.size()); }
  [[nodiscard]] VectorBytes read(Warp& warp, int lane) const;
  void write(Warp& warp, int lane, const std::byte* bytes) const;
};

/// Unlike Decoder::type it takes b128, which the next two give as a pair of b64.
Type access_type(Decoder& decoder);
VectorRows vector_source(Decoder& decoder, size_t operand, Type type, int length);
VectorRows vector_target(Decoder& decoder, size_t operand, Type type, int length);

/// The memory order and the scope. Hints for the caches go with them.
struct MemoryOrder {
  explicit MemoryOrder(Decoder& decoder);

  bool is_strong;
  bool releases;
  bool spans_grid;
};

/// The operation of atom, red and their asynchronous kin.
class Reduction {
 public:
  explicit Reduction(Decoder& decoder);

  [[nodiscard]] bool compares() const { return operation_ == kCas; }
  [[nodiscard]] bool overwrites() const { return operation_ == kExch; }
  /// On each element of `bytes` bytes. A compare-and-swap is left to the caller.
  void apply(Type type, bool flushes, std::byte* memory, const std::byte* operands, int bytes) const;

 private:
  enum Operation : uint8_t { kAdd, kMin, kMax, kAnd, kOr, kXor, kInc, kDec, kExch, kCas };

  [[nodiscard]] uint64_t combine(Type type, bool flushes, uint64_t old, uint64_t operand) const;

  Operation operation_;
};

}  // namespace cubind::emulator
