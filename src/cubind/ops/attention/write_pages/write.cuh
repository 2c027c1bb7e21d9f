// Writes new keys or values to their slots. The CPU backend and the kernel both run this.
#pragma once

#include "cubind/ops/attention/shared/any_type.cuh"

namespace cubind::attention::write {

inline constexpr int kThreads = 256;

struct Params {
  AnyArray pages, rows;
  const int* slots;
  const float* scales;
  /// In elements. An entry is one of vmap.
  long long entry_stride, page_stride, place_stride, head_stride;
  long long row_stride, row_head_stride;
  long long slot_count;  ///< Of one entry.
  unsigned tokens;       ///< Of one entry.
  unsigned page_size, kv_heads, dim;
};

/// `token` counts through all entries.
template <int kCount>
CUBIND_HOST_DEVICE void write_run(const Params& params, unsigned token, unsigned head, unsigned column) {
  const int slot = params.slots[token];
  if (slot < 0 || slot >= params.slot_count) return;
  const unsigned entry = token / params.tokens;
  const long long from = token * params.row_stride + head * params.row_head_stride + column;
  const long long to = entry * params.entry_stride + slot / params.page_size * params.page_stride +
                       slot % params.page_size * params.place_stride + head * params.head_stride + column;
  if (params.rows.type == params.pages.type && params.pages.type != AnyType::kFp32) {
    params.pages.run_at<unsigned short, kCount>(to) = params.rows.run_at<unsigned short, kCount>(from);
    return;
  }
  Floats<kCount> values = params.rows.load<kCount>(from);
  if (params.scales != nullptr) {
    const float scale = params.scales[static_cast<long long>(entry) * params.kv_heads + head];
    for (float& value : values.bits) value /= scale;
  }
  params.pages.store(to, values);
}

}  // namespace cubind::attention::write
