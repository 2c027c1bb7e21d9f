// The choices that say how an array is stored as MXFP8 or as blockwise fp8. They are public, and kernels take them.
#pragma once

namespace cubind::mxfp8 {

enum class Format : unsigned char { kE4m3, kE5m2 };
enum class Rounding : unsigned char { kRceil, kFloor };
enum class Direction : unsigned char { kRowwise, kColwise, kBoth };
enum class ScaleLayout : unsigned char { kPlain, kPadded, kSwizzled };

}  // namespace cubind::mxfp8

namespace cubind::fp8 {

enum class Rounding : unsigned char { kRceil, kNone };
enum class Direction : unsigned char { kRowwise, kTransposed, kBoth };

}  // namespace cubind::fp8
