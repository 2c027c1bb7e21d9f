#include "cubind/tools/mismatch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "cubind/base/error.h"
#include "cubind/base/float16.h"
#include "cubind/base/parallel.h"
#include "cubind/base/text.h"

namespace cubind {
namespace {

/// The elements that count as near each other.
constexpr int64_t kRun = 64;
constexpr int64_t kRunsInTask = 1024;
constexpr int64_t kSampledRuns = 4096;

struct Found {
  int64_t count = 0;
  int64_t first = 0;
  double got = 0;
  double expected = 0;
};

/// `convert` gives the number that a `Stored` stands for.
template <class Stored, class Convert>
class Comparison {
 public:
  Comparison(const Tensor& got, const Tensor& expected, int64_t size, Convert convert)
      : got_(static_cast<const Stored*>(got.data)),
        expected_(static_cast<const Stored*>(expected.data)),
        size_(size),
        runs_((size + kRun - 1) / kRun),
        convert_(convert) {}

  /// A negative tolerance asks for the same bits.
  [[nodiscard]] Found find(double tolerance) const {
    const double floor = tolerance < 0 ? 0 : median_magnitude();
    std::vector<Found> parts((runs_ + kRunsInTask - 1) / kRunsInTask);
    parallel_for(std::ssize(parts), [&](int64_t task) {
      for (int64_t run = task * kRunsInTask; run < std::min(runs_, (task + 1) * kRunsInTask); ++run) {
        compare(run, tolerance, floor, parts[task]);
      }
    });
    Found all;
    for (const Found& part : parts) {
      const int64_t count = all.count + part.count;
      if (all.count == 0) all = part;
      all.count = count;
    }
    return all;
  }

  void measure(double relative, std::optional<double> absolute, std::span<float> ratios) const {
    const double floor = median_magnitude();
    parallel_for((runs_ + kRunsInTask - 1) / kRunsInTask, [&](int64_t task) {
      for (int64_t run = task * kRunsInTask; run < std::min(runs_, (task + 1) * kRunsInTask); ++run) {
        const double slack = absolute ? *absolute : relative * std::max(floor, magnitude(run));
        for (int64_t at = run * kRun; at < end_of(run); ++at) {
          ratios[at] = static_cast<float>(ratio(convert_(got_[at]), convert_(expected_[at]), relative, slack));
        }
      }
    });
  }

 private:
  [[nodiscard]] int64_t end_of(int64_t run) const { return std::min(size_, (run + 1) * kRun); }

  /// About the deviation of what is finite and not zero. It comes from the lower quartile, so that huge elements, such
  /// as masked logits, do not excuse the rest.
  [[nodiscard]] double magnitude(int64_t run) const {
    std::array<double, kRun> sizes{};
    int64_t count = 0;
    for (int64_t at = run * kRun; at < end_of(run); ++at) {
      const double size = std::abs(static_cast<double>(convert_(expected_[at])));
      if (size > 0 && std::isfinite(size)) sizes[count++] = size;
    }
    std::nth_element(sizes.begin(), sizes.begin() + count / 4, sizes.begin() + count);
    return 3 * sizes[count / 4];
  }

  [[nodiscard]] double median_magnitude() const {
    std::vector<double> magnitudes;
    for (int64_t run = 0; run < runs_; run += (runs_ / kSampledRuns) | 1) {
      if (const double found = magnitude(run); found > 0) magnitudes.push_back(found);
    }
    if (magnitudes.empty()) return 0;
    const auto middle = magnitudes.begin() + (std::ssize(magnitudes) - 1) / 2;
    std::ranges::nth_element(magnitudes, middle);
    return *middle;
  }

  [[nodiscard]] bool same_bits(int64_t at, int64_t count) const {
    return std::memcmp(got_ + at, expected_ + at, count * sizeof(Stored)) == 0;  // NOLINT(*-memory-comparison)
  }

  void compare(int64_t run, double tolerance, double floor, Found& found) const {
    if (same_bits(run * kRun, end_of(run) - run * kRun)) return;
    std::optional<double> near;
    for (int64_t at = run * kRun; at < end_of(run); ++at) {
      const auto got = static_cast<double>(convert_(got_[at]));
      const auto expected = static_cast<double>(convert_(expected_[at]));
      if (tolerance < 0 ? same_bits(at, 1) : is_close(got, expected, tolerance, floor)) continue;
      // The run's own magnitude is slow to find, and seldom needed.
      if (tolerance > 0 && !near) near = magnitude(run);
      if (near && is_close(got, expected, tolerance, *near)) continue;
      if (found.count++ == 0) found = {1, at, got, expected};
    }
  }

  static bool is_close(double got, double expected, double tolerance, double near) {
    return ratio(got, expected, tolerance, tolerance * near) <= 1;
  }

  static double ratio(double got, double expected, double relative, double absolute) {
    if (got == expected || (std::isnan(got) && std::isnan(expected))) return 0;
    if (!std::isfinite(got) || !std::isfinite(expected)) return std::numeric_limits<double>::infinity();
    return std::abs(got - expected) / (relative * std::abs(expected) + absolute);
  }

  const Stored* got_;
  const Stored* expected_;
  int64_t size_;
  int64_t runs_;
  Convert convert_;
};

float e4m3_to_float(uint8_t bits) {
  if ((bits & 0x7F) == 0x7F) return NAN;
  return 256 * fp16_to_float(static_cast<uint16_t>((bits & 0x80) << 8 | (bits & 0x7F) << 7));
}

float e5m2_to_float(uint8_t bits) { return fp16_to_float(static_cast<uint16_t>(bits << 8)); }

float e8m0_to_float(uint8_t bits) { return bits == 0xFF ? NAN : std::ldexp(1.0F, bits - 127); }

Found compare(const Tensor& got, const Tensor& expected, int64_t size, double tolerance) {
  const auto as = [&]<class Stored>(Stored /*type*/, int64_t count, double allowed, auto convert) {
    return Comparison<Stored, decltype(convert)>(got, expected, count, convert).find(allowed);
  };
  const auto same = [](auto value) { return value; };
  switch (got.dtype) {
    case DType::kBfloat16: return as(uint16_t(), size, tolerance, [](uint16_t bits) { return bf16_to_float(bits); });
    case DType::kFloat16: return as(uint16_t(), size, tolerance, [](uint16_t bits) { return fp16_to_float(bits); });
    case DType::kFloat32: return as(float(), size, tolerance, same);
    case DType::kFloat64: return as(double(), size, tolerance, same);
    case DType::kComplex64: return as(float(), 2 * size, tolerance, same);
    case DType::kComplex128: return as(double(), 2 * size, tolerance, same);
    case DType::kFloat8E4m3: return as(uint8_t(), size, tolerance, e4m3_to_float);
    case DType::kFloat8E5m2: return as(uint8_t(), size, tolerance, e5m2_to_float);
    case DType::kFloat8E8m0: return as(uint8_t(), size, tolerance, e8m0_to_float);
    case DType::kInt8: return as(int8_t(), size, -1, same);
    case DType::kInt16: return as(int16_t(), size, -1, same);
    case DType::kUint16: return as(uint16_t(), size, -1, same);
    case DType::kInt32: return as(int32_t(), size, -1, same);
    case DType::kUint32: return as(uint32_t(), size, -1, same);
    case DType::kInt64: return as(int64_t(), size, -1, same);
    case DType::kUint64: return as(uint64_t(), size, -1, same);
    default: return as(uint8_t(), size, -1, same);
  }
}

}  // namespace

std::optional<std::string> find_mismatch(const Tensor& got, const Tensor& expected, double tolerance) {
  const int64_t size = got.spec().size().evaluate({});
  const Found found = compare(got, expected, size, tolerance);
  if (found.count == 0) return std::nullopt;
  const int64_t parts = got.dtype == DType::kComplex64 || got.dtype == DType::kComplex128 ? 2 : 1;
  std::vector<int64_t> coordinate(got.shape.size());
  int64_t index = found.first / parts;
  for (size_t axis = coordinate.size(); axis-- > 0; index /= got.shape[axis])
    coordinate[axis] = index % got.shape[axis];
  return concat("[", join(coordinate), "] is ", found.got, ", not ", found.expected, " (", found.count, " of ",
                size * parts, " differ)");
}

void measure_errors(const Tensor& got, const Tensor& expected, double relative, std::optional<double> absolute,
                    std::span<float> ratios) {
  const auto as = [&]<class Stored>(Stored /*type*/, auto convert) {
    Comparison<Stored, decltype(convert)>(got, expected, std::ssize(ratios), convert)
        .measure(relative, absolute, ratios);
  };
  if (got.dtype == DType::kFloat32) {
    as(float(), [](float value) { return value; });
  } else if (got.dtype == DType::kFloat64) {
    as(double(), [](double value) { return value; });
  } else {
    throw InvalidArgument("errors are measured in float32 or float64, not ", got.dtype);
  }
}

double usual_tolerance(DType output, std::span<const Tensor> inputs) {
  if (item_bytes(output) == 1) return 0;
  if (output == DType::kBfloat16) return 0x1p-5;
  if (output == DType::kFloat16) return 0x1p-8;
  if (output == DType::kFloat64 || output == DType::kComplex128) return 0x1p-30;
  // Tensor cores round the sums of narrow inputs more coarsely than fp32 does.
  const auto is_narrow = [](const Tensor& input) { return !is_integer(input.dtype) && item_bytes(input.dtype) < 4; };
  return std::ranges::any_of(inputs, is_narrow) ? 0x1p-9 : 0x1p-13;
}

}  // namespace cubind
