#include "cubind/jit/standard_headers.h"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "cubind/base/text.h"

namespace cubind {
namespace {

/// The functions are built in, and <cuda/std/cmath> takes far longer to read than most kernels.
constexpr std::string_view kMathHeader = R"(
#include <cuda/std/limits>
#ifndef INFINITY
#define INFINITY ::cuda::std::numeric_limits<float>::infinity()
#define NAN ::cuda::std::numeric_limits<float>::quiet_NaN()
#endif
#ifndef HUGE_VAL
#define HUGE_VAL ::cuda::std::numeric_limits<double>::infinity()
#define HUGE_VALF ::cuda::std::numeric_limits<float>::infinity()
#endif
#ifndef M_PI
#define M_E 2.7182818284590452354
#define M_LOG2E 1.4426950408889634074
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440
#endif
)";

/// <cuda/std/cfloat> has none of these under NVRTC.
constexpr std::string_view kFloatHeader = R"(
#ifndef FLT_MAX
#define FLT_RADIX 2
#define FLT_MANT_DIG 24
#define FLT_DIG 6
#define FLT_MIN_EXP (-125)
#define FLT_MAX_EXP 128
#define FLT_EPSILON 0x1p-23f
#define FLT_TRUE_MIN 0x1p-149f
#define FLT_MIN 0x1p-126f
#define FLT_MAX 0x1.fffffep127f
#define DBL_MANT_DIG 53
#define DBL_DIG 15
#define DBL_MIN_EXP (-1021)
#define DBL_MAX_EXP 1024
#define DBL_EPSILON 0x1p-52
#define DBL_TRUE_MIN 0x1p-1074
#define DBL_MIN 0x1p-1022
#define DBL_MAX 0x1.fffffffffffffp1023
#endif
)";

std::map<std::string, std::string> standard_texts() {
  std::map<std::string, std::string> texts = {
      {"assert.h", ""},
      {"cfloat", std::string(kFloatHeader)},
      {"cstdio", "namespace std { using ::printf; }\n"},
      {"float.h", std::string(kFloatHeader)},
      {"inttypes.h", "#include <cuda/std/cstdint>\n"},
      {"limits.h", "#include <cuda/std/climits>\n"},
      {"math.h", std::string(kMathHeader)},
      {"stdbool.h", ""},
      {"stddef.h", "#include <cuda/std/cstddef>\n"},
      {"stdint.h", "#include <cuda/std/cstdint>\n"},
      {"stdio.h", ""},
      {"stdlib.h", ""},
      {"string.h", ""},
  };
  for (const char* name : {"array", "bit", "cassert", "climits", "cmath", "concepts", "cstddef", "cstdint", "cstdlib",
                           "cstring", "initializer_list", "limits", "tuple", "type_traits", "utility"}) {
    texts[name] = concat("#include <cuda/std/", name, ">\nnamespace cuda::std {}\n",
                         "namespace std { using namespace ::cuda::std; }\n");
  }
  // libcu++ defines these two again, whatever <math.h> has done.
  texts["cmath"] = concat("#ifndef CUBIND_CMATH\n#define CUBIND_CMATH\n#undef INFINITY\n#undef NAN\n", texts["cmath"],
                          "#include <math.h>\n#endif\n");
  return texts;
}

}  // namespace

const EmbeddedFile* standard_header(std::string_view name) {
  static const auto& texts = *new auto(standard_texts());
  static const auto& files = *[] {
    auto* listed = new std::vector<EmbeddedFile>;
    for (const auto& [file, text] : texts) listed->push_back({.name = file, .bytes = text});
    return listed;
  }();
  const auto found = std::ranges::find(files, name, &EmbeddedFile::name);
  return found == files.end() ? nullptr : &*found;
}

}  // namespace cubind
