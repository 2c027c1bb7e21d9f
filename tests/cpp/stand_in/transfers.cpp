// Fills, copies and tensor maps. Addresses are recorded and never followed, so a test may make them up.
#include <algorithm>
#include <cstring>

#include "stand_in/state.h"

using namespace stand_in;  // NOLINT(google-build-using-namespace)

namespace {

template <class Pattern>
CUresult fill(std::string_view function, CUdeviceptr to, Pattern pattern, size_t count, CUstream stream) {
  return entry_in_context(function, [&] {
    constexpr size_t kWidth = sizeof(Pattern);
    if (to == 0 || to % kWidth != 0) return CUDA_ERROR_INVALID_VALUE;
    return queue(stream,
                 {.kind = "fill", .to = to, .bytes = count * kWidth, .pattern = pattern, .pattern_bytes = kWidth});
  });
}

bool is_valid(const EncodedMap& map) {
  for (uint32_t axis = 0; axis < map.rank; ++axis) {
    if (map.shape[axis] == 0 || map.shape[axis] > uint64_t{1} << 32) return false;
    if (map.box[axis] == 0 || map.box[axis] > 256) return false;
  }
  const auto is_stride = [](uint64_t bytes) { return bytes % 16 == 0 && bytes < uint64_t{1} << 40; };
  return map.base != 0 && map.base % 16 == 0 && std::ranges::all_of(map.strides_bytes, is_stride);
}

}  // namespace

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char pattern, size_t count, CUstream stream) {
  return fill("cuMemsetD8Async", to, pattern, count, stream);
}

CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short pattern, size_t count, CUstream stream) {
  return fill("cuMemsetD16Async", to, pattern, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned pattern, size_t count, CUstream stream) {
  return fill("cuMemsetD32Async", to, pattern, count, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return entry_in_context("cuMemcpyDtoDAsync", [&] {
    if (to == 0 || from == 0) return CUDA_ERROR_INVALID_VALUE;
    return queue(stream, {.kind = "copy", .to = to, .from = from, .bytes = bytes});
  });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank, void* base,
                                const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* /*element_strides*/, CUtensorMapInterleave /*interleave*/,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  return entry_in_context("cuTensorMapEncodeTiled", [&] {
    if (rank < 1 || rank > 5 || reinterpret_cast<uintptr_t>(encoded) % 64 != 0) return CUDA_ERROR_INVALID_VALUE;
    EncodedMap map = {reinterpret_cast<uint64_t>(base), {}, {}, {}, rank, type, swizzle, promotion, fill};
    std::copy_n(shape, rank, map.shape.begin());
    std::copy_n(strides, rank - 1, map.strides_bytes.begin());
    std::copy_n(box, rank, map.box.begin());
    static_assert(sizeof(map) <= sizeof(*encoded));
    *encoded = {};
    std::memcpy(encoded, &map, sizeof(map));
    return is_valid(map) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  });
}
