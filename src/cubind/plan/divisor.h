// The argument for a Divisor of device/divisor.cuh.
#pragma once

#include "cubind/plan/argument.h"

namespace cubind {

inline Struct divisor(const Expr& value) { return {{i64((int64_t{1} << 62) / max(value, 1) + 1), i32(value)}}; }

}  // namespace cubind
