// The matrix instructions of one warp.
#include <cstring>

#include "cubind/emulator/access.h"
#include "cubind/emulator/instructions/matrix.h"

namespace cubind::emulator {
namespace {

using Role = Fragment::Role;
/// 8 x 8 elements of 16 bits. Each lane's register has two neighbours in a row.
using Square = std::array<std::array<uint16_t, 8>, 8>;

uint16_t& element_in(Square& square, int lane, int half, bool is_transposed) {
  const int column = lane % 4 * 2 + half;
  return is_transposed ? square[column][lane / 4] : square[lane / 4][column];
}

Square gather_square(const uint64_t* values, bool is_transposed) {
  Square square;
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (const int half : {0, 1}) element_in(square, lane, half, is_transposed) = values[lane] >> half * 16;
  }
  return square;
}

void spread_square(Square square, uint64_t* values, bool is_transposed) {
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    values[lane] = element_in(square, lane, 0, is_transposed) | uint32_t{element_in(square, lane, 1, is_transposed)}
                                                                    << 16;
  }
}

/// ldmatrix and stmatrix. Eight lanes give the rows' addresses for each register.
template <bool kLoads>
Action move_squares(Decoder& decoder) {
  const int doublings = decoder.take_one({"x1", "x2", "x4"});
  decoder.require(decoder.take("m8n8") && decoder.take("b16") && doublings >= 0);
  const bool is_transposed = decoder.take("trans");
  const std::vector<Row> rows = kLoads ? decoder.targets(0, 1 << doublings) : decoder.sources(1, 1 << doublings);
  return for_whole_warp(decoder, [=, address = decoder.address(kLoads ? 1 : 0, decoder.space())](Warp& warp) {
    const Access access(warp, address.space, kLoads ? kReads : kWrites);
    std::array<Square, 4> squares;
    int lane = 0;
    for (size_t at = 0; at < rows.size(); ++at) {
      if (!kLoads) squares[at] = gather_square(warp[rows[at]], is_transposed);
      for (auto& row : squares[at]) {
        if (kLoads) access.load(lane, address.in(warp, lane), row.data(), sizeof(row));
        if (!kLoads) access.store(lane, address.in(warp, lane), row.data(), sizeof(row));
        ++lane;
      }
    }
    for (size_t at = 0; kLoads && at < rows.size(); ++at) spread_square(squares[at], warp[rows[at]], is_transposed);
  });
}

Action transpose_square(Decoder& decoder) {
  decoder.require(decoder.take("m8n8") && decoder.take("trans") && decoder.take("b16"));
  return for_whole_warp(decoder, [target = decoder.target(0), source = decoder.source(1)](Warp& warp) {
    spread_square(gather_square(warp[source], false), warp[target], true);
  });
}

template <bool kOpaque>
Action multiply_fragments(Decoder& decoder) {
  const ProductShape shape(decoder);
  const int left_order = decoder.take_one({"row", "col"});
  const int right_order = decoder.take_one({"row", "col"});
  decoder.require(kOpaque || (left_order == 0 && right_order == 1));
  const bool saturates = decoder.take("satfinite");
  decoder.require(decoder.rounding().value_or(Rounding::kNearest) == Rounding::kNearest);
  const Type result_type = decoder.type();
  // wmma names only the types of its sums if its operands are f16.
  const bool names_operands = decoder.types_left() == 3;
  const Type left_type = names_operands ? decoder.type() : *find_type("f16");
  const Type right_type = names_operands ? decoder.type() : left_type;
  const auto role = [](Role given) { return kOpaque ? Role::kOpaque : given; };
  const Fragment result = fragment_of(decoder, 0, {role(Role::kSums), result_type, shape.m, shape.n}, true);
  const Fragment left = fragment_of(decoder, 1, {role(Role::kLeft), left_type, shape.m, shape.k});
  const Fragment right = fragment_of(decoder, 2, {role(Role::kRight), right_type, shape.k, shape.n});
  const Fragment start = fragment_of(decoder, 3, {role(Role::kSums), decoder.type(), shape.m, shape.n});
  return for_whole_warp(decoder, [=](Warp& warp) {
    Matrix sums = start.read(warp);
    add_product(sums, left.read(warp), right.read(warp), result_type == kF64);
    result.write(warp, sums, saturates);
    warp.cluster.now += shape.m * shape.n / 2;  // As for wgmma.
  });
}

/// wmma.load and wmma.store.
template <bool kLoads>
Action move_fragment(Decoder& decoder) {
  const int which = decoder.take_one({"a", "b", "c", "d"});
  const ProductShape shape(decoder);
  const bool is_by_columns = decoder.take_one({"row", "col"}) == 1;
  const Address address = decoder.address(kLoads ? 1 : 0, decoder.space());
  const Type type = decoder.type();
  decoder.require(which >= 0 && type.bits >= 8);
  const Fragment fragment =
      fragment_of(decoder, kLoads ? 0 : 1,
                  {Role::kOpaque, type, which == 1 ? shape.k : shape.m, which == 0 ? shape.k : shape.n}, kLoads);
  const Row stride = decoder.source_or(2, is_by_columns ? fragment.rows : fragment.columns);
  return for_whole_warp(decoder, [=](Warp& warp) {
    const Access access(warp, address.space, kLoads ? kReads : kWrites);
    const uint64_t base = address.in(warp, 0);
    const uint64_t step = static_cast<uint32_t>(warp[stride][0]);
    static_cast<void>(access.find(0, base, type.bytes(), 16));
    for (int lane = 0; lane < kWarpLanes; ++lane) {
      int element = 0;
      for (const Row each : fragment.registers) {
        auto* bytes = reinterpret_cast<std::byte*>(&warp[each][lane]);
        for (int part = 0; part < fragment.per_register(); ++part, bytes += type.bytes()) {
          const auto [row, column] = fragment.place_of(lane, element++);
          const uint64_t at = base + (is_by_columns ? column * step + row : row * step + column) * type.bytes();
          if (kLoads) access.load(lane, at, bytes, type.bytes());
          if (!kLoads) access.store(lane, at, bytes, type.bytes());
        }
      }
    }
  });
}

}  // namespace

Opcodes mma_opcodes() {
  return {
      {"ldmatrix", move_squares<true>},     {"mma.sync", multiply_fragments<false>},
      {"movmatrix", transpose_square},      {"stmatrix", move_squares<false>},
      {"wmma.load", move_fragment<true>},   {"wmma.mma", multiply_fragments<true>},
      {"wmma.store", move_fragment<false>},
  };
}

}  // namespace cubind::emulator
