#include "cubind/tools/mismatch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "cubind/base/float16.h"
#include "cubind/base/parallel.h"
#include "cubind/base/text.h"

namespace cubind {
namespace {

/// The elements that count as near each other.
constexpr int64_t kRun = 64;
constexpr int64_t kRunsInTask = 1024;
constexpr int64_t kSampledRuns = 4096;

/// Some elements: how many, and the first.
struct Found {
  int64_t count = 0;
  int64_t first = 0;
  double got = 0;
  double expected = 0;

  void add(const Found& later) {
    const int64_t total = count + later.count;
    if (count == 0) *this = later;
    count = total;
  }
};

/// A complex number counts as two.
int64_t parts_of(DType dtype) { return dtype == DType::kComplex64 || dtype == DType::kComplex128 ? 2 : 1; }
int64_t count_of(const Tensor& tensor) { return tensor.spec().size().evaluate({}) * parts_of(tensor.dtype); }

/// NaN and infinities are no distance from their like, and infinitely far from all else.
double error_ratio(double got, double expected, double limit, double negligible) {
  if (got == expected || (std::isnan(got) && std::isnan(expected))) return 0;
  if (!std::isfinite(got) || !std::isfinite(expected)) return std::numeric_limits<double>::infinity();
  const double error = std::abs(got - expected);
  return error <= negligible ? std::min(error / limit, 1.0) : error / limit;
}

/// `convert` gives the number that a `Stored` stands for.
template <class Stored, class Convert>
class Comparison {
 public:
  Comparison(const Compared& output, Convert convert)
      : output_(output),
        got_(static_cast<const Stored*>(output.got.data)),
        expected_(static_cast<const Stored*>(output.expected.data)),
        size_(count_of(output.got)),
        runs_((size_ + kRun - 1) / kRun),
        convert_(convert) {}

  [[nodiscard]] Found find_wrong() const {
    const double floor = output_.tolerance.relative > 0 ? median_magnitude() : 0;
    std::vector<Found> parts((runs_ + kRunsInTask - 1) / kRunsInTask);
    parallel_for(std::ssize(parts), [&](int64_t task) {
      for (int64_t run = task * kRunsInTask; run < std::min(runs_, (task + 1) * kRunsInTask); ++run) {
        compare(run, floor, parts[task]);
      }
    });
    Found all;
    for (const Found& part : parts) all.add(part);
    return all;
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

  [[nodiscard]] double ratio(int64_t at, double near) const {
    if constexpr (std::is_integral_v<std::invoke_result_t<Convert, Stored>>) {
      return same_bits(at, 1) ? 0 : std::numeric_limits<double>::infinity();
    } else {
      const Tolerance& allowed = output_.tolerance;
      const double expected = convert_(expected_[at]);
      const double limit = allowed.relative * std::abs(expected) + allowed.absolute.value_or(allowed.relative * near);
      return error_ratio(convert_(got_[at]), expected, limit, allowed.negligible);
    }
  }

  void compare(int64_t run, double floor, Found& wrong) const {
    if (same_bits(run * kRun, end_of(run) - run * kRun)) return;
    std::optional<double> near;
    for (int64_t at = run * kRun; at < end_of(run); ++at) {
      // The run's own magnitude is slow to find, and a verdict seldom needs it.
      if (output_.ratios == nullptr && ratio(at, floor) <= 1) continue;
      if (!near) near = std::max(floor, magnitude(run));
      const double found = ratio(at, *near);
      if (found > 1)
        wrong.add({1, at, static_cast<double>(convert_(got_[at])), static_cast<double>(convert_(expected_[at]))});
      if (output_.ratios == nullptr) continue;
      float& worst = output_.ratios[at / parts_of(output_.got.dtype)];
      worst = std::max(worst, static_cast<float>(found));
    }
  }

  const Compared& output_;
  const Stored* got_;
  const Stored* expected_;
  int64_t size_;
  int64_t runs_;
  Convert convert_;
};

float fp8_value(DType dtype, uint8_t bits) {
  if (dtype == DType::kFloat8E8m0) return bits == 0xFF ? NAN : std::ldexp(1.0F, bits - 127);
  if (dtype == DType::kFloat8E5m2) return fp16_to_float(static_cast<uint16_t>(bits << 8));
  if ((bits & 0x7F) == 0x7F) return NAN;
  return 256 * fp16_to_float(static_cast<uint16_t>((bits & 0x80) << 8 | (bits & 0x7F) << 7));
}

Found compare_values(const Compared& output) {
  const auto as = [&]<class Stored>(Stored /*type*/, auto convert) {
    return Comparison<Stored, decltype(convert)>(output, convert).find_wrong();
  };
  const auto same = [](auto value) { return value; };
  switch (const DType dtype = output.got.dtype) {
    case DType::kBfloat16: return as(uint16_t(), [](uint16_t bits) { return bf16_to_float(bits); });
    case DType::kFloat16: return as(uint16_t(), [](uint16_t bits) { return fp16_to_float(bits); });
    case DType::kFloat32:
    case DType::kComplex64: return as(float(), same);
    case DType::kFloat64:
    case DType::kComplex128: return as(double(), same);
    case DType::kFloat8E4m3:
    case DType::kFloat8E5m2:
    case DType::kFloat8E8m0: return as(uint8_t(), [dtype](uint8_t bits) { return fp8_value(dtype, bits); });
    case DType::kInt8: return as(int8_t(), same);
    case DType::kInt16: return as(int16_t(), same);
    case DType::kUint16: return as(uint16_t(), same);
    case DType::kInt32: return as(int32_t(), same);
    case DType::kUint32: return as(uint32_t(), same);
    case DType::kInt64: return as(int64_t(), same);
    case DType::kUint64: return as(uint64_t(), same);
    default: return as(uint8_t(), same);
  }
}

/// About how many codes apart two numbers are: at most 1 for adjacent ones.
double codes_apart(const Compared& output, double got, double expected) {
  const DType dtype = output.got.dtype;
  const double epsilon = dtype == DType::kFloat8E4m3 ? 0.125 : dtype == DType::kFloat8E5m2 ? 0.25 : 1;
  const double smallest = fp8_value(dtype, dtype == DType::kFloat8E8m0 ? 0 : 1);
  const double step = std::max(epsilon * std::min(std::abs(got), std::abs(expected)), smallest);
  return error_ratio(got, expected, step, output.tolerance.negligible);
}

/// Gives the wrong elements, and the number that differ at all. As many as `rescaled` have another scale.
std::pair<Found, int64_t> compare_codes(const Compared& output, int64_t adjacent_codes, int64_t rescaled) {
  const auto* ours = static_cast<const uint8_t*>(output.got.data);
  const auto* theirs = static_cast<const uint8_t*>(output.expected.data);
  const int64_t size = count_of(output.got);
  int64_t rescalable = rescaled;
  Found differing;
  Found wrong;
  for (int64_t at = 0; at < size; ++at) {
    if (ours[at] == theirs[at]) continue;
    const Found element{1, at, fp8_value(output.got.dtype, ours[at]), fp8_value(output.got.dtype, theirs[at])};
    const auto apart = [&](double factor) { return codes_apart(output, element.got, factor * element.expected); };
    double steps = apart(1);
    if (steps == 0) continue;
    if (steps > 1 && rescalable-- > 0 && std::min(apart(2), apart(0.5)) <= output.tolerance.rescaled_steps) steps = 1;
    differing.add(element);
    if (steps > 1) wrong.add(element);
    if (output.ratios != nullptr) output.ratios[at] = static_cast<float>(steps);
  }
  if (differing.count <= adjacent_codes + rescaled) return {wrong, differing.count};
  // Rounding changes a code now and then, but only a fault changes many.
  for (float& ratio : std::span(output.ratios, output.ratios != nullptr ? size : 0)) ratio += ratio > 0 ? 1 : 0;
  return {wrong.count > 0 ? wrong : differing, differing.count};
}

/// The same for scales in fp32, of which one that rounds the other way doubles or halves.
std::pair<Found, int64_t> compare_scales(const Compared& output, int64_t adjacent_codes) {
  const auto* ours = static_cast<const float*>(output.got.data);
  const auto* theirs = static_cast<const float*>(output.expected.data);
  Found differing;
  Found wrong;
  for (int64_t at = 0; at < count_of(output.got); ++at) {
    const Found element{1, at, ours[at], theirs[at]};
    // Unrounded, a scale follows the last bit of its block's largest value.
    const double ratio = error_ratio(element.got, element.expected, 0x1p-7 * std::abs(element.expected), 0);
    if (ratio <= 1) continue;
    const bool is_adjacent = element.got == 2 * element.expected || element.expected == 2 * element.got;
    (is_adjacent ? differing : wrong).add(element);
    if (output.ratios != nullptr) output.ratios[at] = is_adjacent ? 1 : static_cast<float>(ratio);
  }
  return {wrong.count > 0 || differing.count <= adjacent_codes ? wrong : differing, differing.count};
}

/// The elements of `data` that one scale serves at most.
int64_t block_size(const Tensor& data, const Tensor& scales) {
  if (scales.dtype != DType::kFloat32) return 32;
  return count_of(data) > 128 * count_of(scales) ? 128 * 128 : 128;
}

std::pair<Found, int64_t> compare_output(const Compared& output, int64_t rescaled) {
  const std::optional<int64_t> adjacent_codes = output.tolerance.adjacent_codes;
  if (!adjacent_codes) return {compare_values(output), 0};
  return output.got.dtype == DType::kFloat32 ? compare_scales(output, *adjacent_codes)
                                             : compare_codes(output, *adjacent_codes, rescaled);
}

std::string describe(const Tensor& got, const Found& found) {
  std::vector<int64_t> coordinate(got.shape.size());
  int64_t index = found.first / parts_of(got.dtype);
  for (size_t axis = coordinate.size(); axis-- > 0; index /= got.shape[axis])
    coordinate[axis] = index % got.shape[axis];
  return concat("[", join(coordinate), "] is ", found.got, ", not ", found.expected, " (", found.count, " of ",
                count_of(got), " differ)");
}

}  // namespace

std::vector<std::optional<std::string>> find_mismatches(std::span<const Compared> outputs) {
  std::vector<std::optional<std::string>> mismatches(outputs.size());
  std::vector<int64_t> changed_codes(outputs.size());
  for (const bool has_scales : {false, true}) {
    for (size_t at = 0; at < outputs.size(); ++at) {
      const Tolerance& allowed = outputs[at].tolerance;
      if (allowed.scales.has_value() != has_scales) continue;
      const std::optional<size_t> scales = allowed.scales;
      const int64_t rescaled =
          scales ? changed_codes.at(*scales) * block_size(outputs[at].got, outputs[*scales].got) : 0;
      const auto [wrong, differing] = compare_output(outputs[at], rescaled);
      if (wrong.count > 0) mismatches[at] = describe(outputs[at].got, wrong);
      changed_codes[at] = wrong.count > 0 ? 0 : differing;
    }
  }
  return mismatches;
}

}  // namespace cubind
