#include "cubind/ops/matmul/grouped/cpu/matrix.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "cubind/base/float16.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/formats/blockwise.cuh"
#include "cubind/ops/matmul/shared/cpu.h"

namespace cubind::grouped {

using cubind::fp8::kBlock;

void HostRows::read(int64_t row, float* to) const {
  if (dtype == DType::kFloat32) {
    std::copy_n(static_cast<const float*>(data) + row * width, width, to);
    return;
  }
  const uint16_t* from = static_cast<const uint16_t*>(data) + row * width;
  if (dtype == DType::kBfloat16) {
    std::transform(from, from + width, to, [](uint16_t bits) { return bf16_to_float(bits); });
  } else {
    std::transform(from, from + width, to, [](uint16_t bits) { return fp16_to_float(bits); });
  }
}

void HostRows::write(int64_t row, const float* from) const {
  if (dtype == DType::kFloat32) {
    std::copy_n(from, width, static_cast<float*>(data) + row * width);
    return;
  }
  uint16_t* to = static_cast<uint16_t*>(data) + row * width;
  if (dtype == DType::kBfloat16) {
    std::transform(from, from + width, to, [](float value) { return float_to_bf16(value); });
  } else {
    std::transform(from, from + width, to, [](float value) { return float_to_fp16(value); });
  }
}

void HostRows::clear(int64_t first_row, int64_t rows) const {
  const int64_t row_bytes = width * item_bytes(dtype);
  std::fill_n(static_cast<char*>(data) + first_row * row_bytes, rows * row_bytes, 0);
}

HostRows host_rows(const Call& call, const HostTensors& tensors, std::string_view name) {
  const Spec& spec = call.input(name);
  return {tensors.get(name), spec.dtype, value_of(spec.dim(-1))};
}

int64_t host_integer(const Call& call, const HostTensors& tensors, std::string_view name, int64_t at) {
  return call.input(name).dtype == DType::kInt64 ? tensors.get<int64_t>(name)[at] : tensors.get<int32_t>(name)[at];
}

HostMatrix HostMatrix::gather(const HostRows& from, std::span<const int64_t> rows) {
  HostMatrix matrix(std::ssize(rows), from.width);
  for (int64_t at = 0; at < std::ssize(rows); ++at) from.read(rows[at], matrix.row(at));
  return matrix;
}

HostMatrix HostMatrix::weights(const Call& call, const HostTensors& tensors, const std::string& name, int64_t group) {
  const int64_t rows = value_of(call.input(name).dim(-2));
  if (!call.has_input(name + "_scales")) return gather(host_rows(call, tensors, name), run_of_rows(group * rows, rows));
  HostMatrix matrix(rows, value_of(call.input(name).dim(-1)));
  const int64_t across = (matrix.columns_ + kBlock - 1) / kBlock;
  const uint8_t* bytes = tensors.get<uint8_t>(name) + group * std::ssize(matrix.values_);
  const float* scales = tensors.get<float>(name + "_scales") + group * ((rows + kBlock - 1) / kBlock) * across;
  for (int64_t row = 0; row < rows; ++row, bytes += matrix.columns_) {
    for (int64_t column = 0; column < matrix.columns_; ++column) {
      matrix.row(row)[column] =
          mxfp8::decode(bytes[column], mxfp8::Format::kE4m3) * scales[row / kBlock * across + column / kBlock];
    }
  }
  return matrix;
}

void HostMatrix::scatter(const HostRows& to, std::span<const int64_t> rows) {
  for (int64_t at = 0; at < std::ssize(rows); ++at) to.write(rows[at], row(at));
}

HostMatrix HostMatrix::transposed() const {
  constexpr int64_t kBand = 16;
  HostMatrix result(columns_, rows_);
  for (int64_t first = 0; first < rows_; first += kBand) {
    for (int64_t column = 0; column < columns_; ++column) {
      for (int64_t row = first; row < std::min(first + kBand, rows_); ++row) {
        result.row(column)[row] = values_[row * columns_ + column];
      }
    }
  }
  return result;
}

void HostMatrix::round_to(DType dtype) {
  std::vector<uint16_t> narrow(columns_);
  const HostRows line{narrow.data(), dtype, columns_};
  for (int64_t at = 0; at < rows_; ++at) {
    line.write(0, row(at));
    line.read(0, row(at));
  }
}

HostMatrix HostMatrix::quantized(bool wanted, bool shares) const {
  HostMatrix result = *this;
  for (int64_t top = 0; wanted && top < rows_; top += kBlock) {
    const auto rows = static_cast<int>(std::min<int64_t>(kBlock, rows_ - top));
    for (int64_t first = 0; first < columns_; first += kBlock) {
      const auto block = [&](int row) {
        return std::span(result.row(top + row) + first, std::min<int64_t>(kBlock, columns_ - first));
      };
      std::array<float, kBlock> maxima{};
      for (int row = 0; row < rows; ++row) {
        for (const float value : block(row)) maxima[row] = std::max(maxima[row], std::abs(value));
      }
      if (shares) cubind::fp8::share_maxima(maxima.data(), rows);
      for (int row = 0; row < rows; ++row) {
        const cubind::fp8::Scale scale = cubind::fp8::scale_of(maxima[row], {.shows_infinity = true});
        for (float& value : block(row)) {
          value = mxfp8::decode(mxfp8::encode(value * scale.inverse, mxfp8::Format::kE4m3), mxfp8::Format::kE4m3) *
                  scale.value;
        }
      }
    }
  }
  return result;
}

HostMatrix HostMatrix::times(const HostMatrix& other) const {
  HostMatrix result(rows_, other.rows_);
  mxfp8::multiply_floats(values_.data(), other.values_.data(), result.values_.data(), rows_, other.rows_, columns_);
  return result;
}

std::vector<int64_t> run_of_rows(int64_t first, int64_t count) {
  std::vector<int64_t> rows(count);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

}  // namespace cubind::grouped
