// The CPU backends widen each group's operands to float32, and round where the GPU's kernels store.
#pragma once

#include <span>
#include <vector>

#include "cubind/dispatch/op.h"

namespace cubind::grouped {

/// A tensor of bfloat16, float16 or float32, seen as rows of `width`.
struct HostRows {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t width = 0;

  void read(int64_t row, float* to) const;
  void write(int64_t row, const float* from) const;
  void clear(int64_t first_row, int64_t rows) const;
};

/// The input `name`, by its last axis.
HostRows host_rows(const Call& call, const HostTensors& tensors, std::string_view name);
/// An element of an input of int32 or int64.
int64_t host_integer(const Call& call, const HostTensors& tensors, std::string_view name, int64_t at);

class HostMatrix {
 public:
  HostMatrix(int64_t rows, int64_t columns) : values_(rows * columns), rows_(rows), columns_(columns) {}
  static HostMatrix gather(const HostRows& from, std::span<const int64_t> rows);
  /// Matrix `group` of the input `name`, times its scales if it has any.
  static HostMatrix weights(const Call& call, const HostTensors& tensors, const std::string& name, int64_t group);

  [[nodiscard]] float* row(int64_t number) { return values_.data() + number * columns_; }
  void scatter(const HostRows& to, std::span<const int64_t> rows);

  [[nodiscard]] HostMatrix transposed() const;
  /// Each element as it would be read back from `dtype`.
  void round_to(DType dtype);
  /// As it would be read back from blockwise fp8, if `wanted`. With `shares`, as in Stored::shares_scales.
  [[nodiscard]] HostMatrix quantized(bool wanted, bool shares = false) const;
  /// This times the transpose of `other`.
  [[nodiscard]] HostMatrix times(const HostMatrix& other) const;

 private:
  std::vector<float> values_;
  int64_t rows_;
  int64_t columns_;
};

/// `count` numbers from `first` up.
std::vector<int64_t> run_of_rows(int64_t first, int64_t count);

}  // namespace cubind::grouped
