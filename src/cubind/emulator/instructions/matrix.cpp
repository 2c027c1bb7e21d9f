#include "cubind/emulator/instructions/matrix.h"

#include <charconv>
#include <cmath>

#include "cubind/emulator/report.h"

namespace cubind::emulator {

ProductShape::ProductShape(Decoder& decoder) {
  std::string_view word = decoder.take_prefixed("m");
  for (const auto& [letter, size] : {std::pair('m', &m), {'n', &n}, {'k', &k}}) {
    decoder.require(word.starts_with(letter));
    word.remove_prefix(std::from_chars(word.data() + 1, word.data() + word.size(), *size).ptr - word.data());
    decoder.require(*size > 0 && *size <= 256 && *size % 4 == 0);
  }
  decoder.require(word.empty());
}

std::pair<int, int> Fragment::place_of(int lane, int element) const {
  const int group = lane / 4;
  const int packed = per_register();
  const int number = element / packed;
  const int along = lane % 4 * packed + element % packed;
  const int halves = rows / 8;
  if (role == Role::kLeft) return {group + number % halves * 8, along + number / halves * 4 * packed};
  if (role == Role::kRight) return {along + number * 4 * packed, group};
  if (role == Role::kSums)
    return {group + element / 2 % halves * 8, element / 2 / halves * 8 + lane % 4 * 2 + element % 2};
  const int index = (lane * packed * static_cast<int>(registers.size()) + element) % (rows * columns);
  return {index / columns, index % columns};
}

Matrix Fragment::read(Warp& warp) const {
  Matrix matrix(rows, columns);
  int element = 0;
  for (const Row source : registers) {
    for (int part = 0; part < per_register(); ++part, ++element) {
      for (int lane = 0; lane < kWarpLanes; ++lane) {
        const auto [row, column] = place_of(lane, element);
        matrix.at(row, column) = value_of(warp[source][lane] >> part * type.bits, type);
      }
    }
  }
  return matrix;
}

void Fragment::write(Warp& warp, const Matrix& matrix, bool saturates, int kept_bits) const {
  const auto encode = [&](double value) -> uint64_t {
    if (!type.is_float()) {
      const double whole = saturates ? std::clamp<double>(value, INT32_MIN, INT32_MAX) : value;
      return std::abs(whole) < 0x1p62 ? static_cast<int64_t>(whole) : 0;
    }
    if (type != kF32 || std::isnan(value)) return round_to(type, value);
    return std::bit_cast<uint32_t>(
        static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(value) & ~low_bits(52 - kept_bits))));
  };
  int element = 0;
  for (const Row target : registers) {
    for (int part = 0; part < per_register(); ++part, ++element) {
      for (int lane = 0; lane < kWarpLanes; ++lane) {
        const auto [row, column] = place_of(lane, element);
        const uint64_t bits = encode(matrix.values[static_cast<size_t>(row) * columns + column]) << part * type.bits;
        warp[target][lane] = part == 0 ? bits : warp[target][lane] | bits;
      }
    }
  }
}

Fragment fragment_of(Decoder& decoder, size_t operand, Fragment fragment, bool is_target) {
  using enum Fragment::Role;
  const int elements = fragment.rows * fragment.columns;
  const int per_row = kWarpLanes * fragment.per_register();
  decoder.require(fragment.type.count == 1 && fragment.type.bits >= 4 && elements % per_row == 0);
  decoder.require(fragment.role == kOpaque || fragment.role == kRight || fragment.rows == 8 || fragment.rows == 16);
  decoder.require(fragment.role != kRight || fragment.columns == 8);
  decoder.require(fragment.role != kLeft || fragment.columns % (4 * fragment.per_register()) == 0);
  decoder.require(fragment.role != kSums || (fragment.columns % 8 == 0 && fragment.type.bits >= 16));
  // wmma's operands in f16 have more registers than they need.
  const size_t count =
      std::max<size_t>(elements / per_row, fragment.role == kOpaque ? decoder.parts(operand).size() : 0);
  fragment.registers = is_target ? decoder.targets(operand, count) : decoder.sources(operand, count, fragment.type);
  return fragment;
}

void add_product(Matrix& sums, const Matrix& left, const Matrix& right, bool is_f64) {
  constexpr int kWidth = 8;
  for (int row = 0; row < sums.rows; ++row) {
    for (int first = 0; first + kWidth <= sums.columns; first += kWidth) {
      std::array<double, kWidth> part{};
      std::copy_n(&sums.at(row, first), kWidth, part.begin());
      for (int term = 0; term < left.columns; ++term) {
        const double factor = left.values[row * left.columns + term];
        const double* others = &right.values[term * right.columns + first];
        if (is_f64) {
          for (int at = 0; at < kWidth; ++at) part[at] = std::fma(factor, others[at], part[at]);
        } else {
#pragma GCC unroll 8
          for (int at = 0; at < kWidth; ++at) part[at] += factor * others[at];
        }
      }
      std::ranges::copy(part, &sums.at(row, first));
    }
  }
}

Action for_whole_warp(Decoder& decoder, Action action) {
  decoder.ignore({"sync", "aligned"});
  decoder.instruction.is_aligned = true;
  return [action = std::move(action)](Warp& warp) {
    if (warp.active != kAllLanes) {
      fail(warp, first_lane(warp.active), Fault::kMisuse,
           "runs an instruction that needs all 32 lanes without some of them");
    }
    warp.order.meet(kAllLanes, kAllLanes, warp.now() + 1);
    action(warp);
  };
}

}  // namespace cubind::emulator
