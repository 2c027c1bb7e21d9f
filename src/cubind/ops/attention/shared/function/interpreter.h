// Runs a Program on the host, for a row of pairs at a time.
#pragma once

#include <array>

#include "cubind/base/dtype.h"
#include "cubind/ops/attention/shared/function/program.h"

namespace cubind::attention::ir {

/// An integer or a bool as it is, or the bits of a float as an int32.
using Bits = long;

/// One kind that is no leaf, kIndex or kLoad, on the bits of its operands. `type` is that of the last.
void compute(Kind kind, Type type, std::array<const Bits*, 3> operands, std::span<Bits> results);

struct HostArray {
  const void* data;
  DType dtype;
  std::vector<int64_t> shape;
};

class Interpreter {
 public:
  static constexpr int kLanes = 64;
  using Lanes = std::array<Bits, kLanes>;

  /// Which side's tokens lie in the lanes. The other side has one token for each row.
  enum class Side : uint8_t { kQueries, kKeys };

  Interpreter(const Program& program, std::span<const Id> roots, std::vector<HostArray> arrays, Side in_lanes);

  /// Computes all that depends on no row.
  void start(int batch, int head, int first_lane, int lane_count);
  /// Computes the rest. `scores` has one for each lane, if the roots need any.
  void run_row(int token, const float* scores = nullptr);

  [[nodiscard]] const Lanes& bits(Id id) const { return values_[places_[id]]; }
  [[nodiscard]] float real(Id id, int lane) const;
  /// Of the element that a load has read.
  [[nodiscard]] int64_t offset(Id load, int lane) const;

 private:
  void run(std::span<const Id> ids, int token, const float* scores);
  void read(Id load, Lanes& values) const;

  const Program& program_;
  std::vector<HostArray> arrays_;
  Side in_lanes_;
  std::vector<Id> once_, each_row_;
  std::vector<int> places_;  ///< By node, in values_.
  std::vector<Lanes> values_;
  int batch_ = 0, head_ = 0, first_lane_ = 0, lane_count_ = 0;
};

}  // namespace cubind::attention::ir
