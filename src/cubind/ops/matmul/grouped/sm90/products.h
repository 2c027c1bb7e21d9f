// The layer's products on Hopper's main loop that do more than multiply. All widths are multiples of 16 bytes.
#pragma once

#include "cubind/ops/matmul/grouped/steps.h"

namespace cubind::grouped {

/// Multiplies, and applies the gate or its gradient as `job` says. It reads neither product.c nor job.d. With
/// `gathers`, a has a row for each token. In fp8 it serves only the gate, for an h that is a multiple of 128.
void add_gate_product(Steps& steps, const Product& product, const TileJob& job, bool gathers);

/// A product in which a has a row for each token. An outer one must be in 16 bits.
void add_gathering_product(Steps& steps, const Product& product);

}  // namespace cubind::grouped
