// What matmul's kernels take, for the host and the device alike.
#pragma once

#include "cubind/ops/matmul/shared/sm90/params.cuh"

namespace cubind::mxfp8 {

namespace sm90 {

/// A piece of a result on its way out has 128 bytes of each row of a tile.
inline constexpr int kPieceRowBytes = 128;

}  // namespace sm90
}  // namespace cubind::mxfp8
