// A product over groups of rows, as the GPU's planners take it. Each op is one or several of these.
#pragma once

#include "cubind/dispatch/op.h"
#include "cubind/jit/tuned_launches.h"

namespace cubind::grouped {

/// The pointers carry the dtypes. With scales, a and b are E4M3.
struct Product {
  enum class Kind : uint8_t {
    /// c [m, n] of a [m, k] and b [groups, n, k]. Scales are [m, k / 128] and [groups, n / 128, k / 128], rounded up.
    kRows,
    /// The same with b [groups, k, n], in 16 bits only.
    kRowsTransposed,
    /// c [groups, n, k] of a [m, n] and b [m, k]. In fp8 these are [n, 128 * blocks] and [k, 128 * blocks], with scales
    /// [blocks, n] and [blocks, k]. A group has whole blocks, padded with zeros, and those after the last hold garbage.
    kOuter,
  };

  Kind kind = Kind::kRows;
  Expr m;
  Expr n;
  Expr k;
  Expr groups;
  Expr blocks;
  Pointer a;
  Pointer b;
  Pointer c;
  std::optional<Pointer> a_scales;
  std::optional<Pointer> b_scales;
  Pointer starts;             ///< int32 [groups + 1]: where each group starts, and where the last one ends.
  Pointer block_starts;       ///< The same for each group's number of blocks of 128 rows.
  bool zero_leftover = true;  ///< Or else the rows of c after the last group may be left as they are.
};

void add_tuned_product(const Product& product, const Call& call, const DeviceInfo& gpu, Plan& plan,
                       std::vector<TunedLaunch>& launches);
std::vector<Knob> product_knobs();

Launch portable_product(const Product& product, const DeviceInfo& gpu);

}  // namespace cubind::grouped
