#include "cubind/base/dtype.h"

#include <array>
#include <limits>
#include <vector>

#include "cubind/base/error.h"

namespace cubind {
namespace {

struct Traits {
  std::string_view name;
  int64_t bytes;
};

constexpr std::array<Traits, static_cast<size_t>(kLastDType) + 1> kTraits = {{
    {"bool", 1},
    {"int8", 1},
    {"uint8", 1},
    {"int16", 2},
    {"uint16", 2},
    {"int32", 4},
    {"uint32", 4},
    {"int64", 8},
    {"uint64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex64", 8},
    {"complex128", 16},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
    {"float8_e8m0fnu", 1},
}};

}  // namespace

std::string_view name_of(DType dtype) { return kTraits.at(static_cast<size_t>(dtype)).name; }

int64_t item_bytes(DType dtype) { return kTraits.at(static_cast<size_t>(dtype)).bytes; }

DType parse_dtype(std::string_view name) {
  for (size_t index = 0; index < kTraits.size(); ++index) {
    if (kTraits[index].name == name) return static_cast<DType>(index);
  }
  std::vector<std::string_view> names;
  names.reserve(kTraits.size());
  for (const Traits& traits : kTraits) names.push_back(traits.name);
  throw InvalidArgument("dtype ", name, " is not supported; use one of ", join(names));
}

bool is_integer(DType dtype) { return dtype <= DType::kUint64; }

IntegerRange integer_range(DType dtype) {
  using Limits = std::numeric_limits<int64_t>;
  if (dtype == DType::kBool) return {0, 1};
  if (dtype == DType::kInt64) return {Limits::min(), Limits::max()};
  if (dtype == DType::kUint64) return {0, Limits::max()};
  const int64_t count = int64_t{1} << (8 * item_bytes(dtype));
  if (name_of(dtype).starts_with('u')) return {0, count - 1};
  return {-count / 2, count / 2 - 1};
}

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

}  // namespace cubind
