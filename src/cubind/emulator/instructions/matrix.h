// Matrices that are spread over the registers of a warp, and their products.
#pragma once

#include "cubind/emulator/decoder.h"

namespace cubind::emulator {

/// As in "m16n8k16".
struct ProductShape {
  explicit ProductShape(Decoder& decoder);

  int m = 0;
  int n = 0;
  int k = 0;
};

/// Doubles hold every type that tensor cores take exactly.
struct Matrix {
  Matrix(int rows, int columns) : rows(rows), columns(columns), values(static_cast<size_t>(rows) * columns) {}

  double& at(int row, int column) { return values[static_cast<size_t>(row) * columns + column]; }

  int rows;
  int columns;
  std::vector<double> values;
};

/// Which lane and register holds each element of an operand.
struct Fragment {
  enum class Role : uint8_t {
    kLeft,
    kRight,
    kSums,
    kOpaque,  ///< Of wmma, which leaves the layout to the machine.
  };

  Role role;
  Type type;
  int rows;
  int columns;
  std::vector<Row> registers;

  [[nodiscard]] int per_register() const { return std::max(32 / type.bits, 1); }
  [[nodiscard]] std::pair<int, int> place_of(int lane, int element) const;
  [[nodiscard]] Matrix read(Warp& warp) const;
  /// Rounds as tensor cores do. They cut a sum in f32 to `kept_bits` of its mantissa.
  void write(Warp& warp, const Matrix& matrix, bool saturates = false, int kept_bits = 23) const;
};

/// Checks that the operand has the right number of registers.
Fragment fragment_of(Decoder& decoder, size_t operand, Fragment fragment, bool is_target = false);

/// sums += left * right
void add_product(Matrix& sums, const Matrix& left, const Matrix& right, bool is_f64 = false);

/// Takes .sync.aligned, and wraps an action that needs all 32 lanes.
Action for_whole_warp(Decoder& decoder, Action action);

}  // namespace cubind::emulator
