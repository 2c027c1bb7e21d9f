// The typed entry of fp8.matmul.
#pragma once

#include "cubind/ops/matmul/shared/api.h"

namespace cubind::fp8 {

struct MatmulOptions {
  DType dtype = DType::kBfloat16;
  BackendOptions backend{};
};

/// Takes a [..., m, k] and b [..., n, k]. Gives their product [..., m, n].
Operation matmul(const QuantizedSpec& a, const QuantizedSpec& b, const MatmulOptions& options = {});

}  // namespace cubind::fp8
