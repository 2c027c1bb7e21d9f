#include "cubind/plan/launch_limits.h"

#include <algorithm>

#include "cubind/base/error.h"

namespace cubind {
namespace {

void require_between(Guards& guards, const std::string& where, const std::string& name, const Expr& value,
                     int64_t lowest, int64_t highest, std::string_view way_out = "") {
  const Condition holds = (value >= lowest) & (value <= highest);
  if (holds.surely()) return;
  guards.require(holds, concat(where, ": ", name, " must be within ", lowest, "..", highest, way_out), {{name, value}});
}

void require_one_of(Guards& guards, const std::string& where, const std::string& name, int64_t value,
                    std::initializer_list<int64_t> choices) {
  guards.require(Condition(std::ranges::find(choices, value) != choices.end()),
                 concat(where, ": ", name, " must be one of ", join(choices)), {{name, value}});
}

void require_demands(Guards& guards, const Kernel& kernel, const LaunchShape& shape) {
  const LaunchDemands& demands = kernel.demands;
  const Expr blocks = product(shape.cluster.all());
  for (int axis = 0; axis < 3; ++axis) {
    const std::string suffix = concat(".", "xyz"[axis]);
    if (demands.block) {
      const Expr block = shape.block.all()[axis];
      guards.require(block == (*demands.block)[axis],
                     concat(kernel.name, " is compiled for block=(", join(*demands.block), "); launch it with that"),
                     {{"block" + suffix, block}});
    }
    if (!demands.cluster) continue;
    const std::array<int64_t, 3>& sizes = *demands.cluster;
    const std::string declared = concat(kernel.name, " is compiled for cluster=(", join(sizes), ")");
    const Expr grid = shape.grid.all()[axis];
    const Expr cluster = shape.cluster.all()[axis];
    guards.require(grid % sizes[axis] == 0, declared + "; make the grid a multiple of that", {{"grid" + suffix, grid}});
    // The driver takes the kernel's own cluster if given none, but one of more than 8 blocks must be asked for.
    const Condition left_out = (blocks == 1) & Condition(sizes[0] * sizes[1] * sizes[2] <= 8);
    guards.require(left_out | (cluster == sizes[axis]), declared + "; launch it with that",
                   {{"cluster" + suffix, cluster}});
  }
  if (demands.needs_cluster && !demands.cluster) {
    guards.require(blocks > 1, kernel.name + " is compiled to run in clusters; pass a cluster of two blocks or more");
  }
  require_between(guards, kernel.name, "blocks per cluster", blocks, 1, demands.max_cluster_blocks,
                  demands.max_cluster_blocks < 16 ? ", by the kernel's launch bounds" : "");
}

}  // namespace

void require_launch_shape(Guards& guards, const Kernel& kernel, const LaunchShape& shape) {
  const std::string& where = kernel.name;
  for (int axis = 0; axis < 3; ++axis) {
    const std::string suffix = concat(".", "xyz"[axis]);
    const Expr grid = shape.grid.all()[axis];
    const Expr cluster = shape.cluster.all()[axis];
    require_between(guards, where, "grid" + suffix, grid, 0, axis == 0 ? INT32_MAX : 65535,
                    axis == 0 ? "" : "; put a large count in grid.x");
    require_between(guards, where, "block" + suffix, shape.block.all()[axis], 1, axis == 2 ? 64 : 1024);
    require_between(guards, where, "cluster" + suffix, cluster, 1, 16);
    guards.require(grid % cluster == 0, where + ": the grid must be a multiple of the cluster",
                   {{"grid" + suffix, grid}, {"cluster" + suffix, cluster}});
  }
  require_between(guards, where, "threads per block", product(shape.block.all()), 1, kernel.max_threads,
                  kernel.max_threads < 1024 ? ", by the kernel's launch bounds and registers" : "");
  require_demands(guards, kernel, shape);
  require_between(guards, where, "smem_bytes", shape.smem_bytes, 0, INT32_MAX);
}

void require_scalar(Guards& guards, const Scalar& scalar, const std::string& where) {
  const auto* integer = std::get_if<Expr>(&scalar.value);
  const bool unknown = integer != nullptr && integer->kind() != Expr::Kind::kConstant;
  if (unknown && is_integer(scalar.dtype) && scalar.dtype != DType::kInt64) {
    const auto [lowest, highest] = integer_range(scalar.dtype);
    require_between(guards, where, concat("the ", scalar.dtype), *integer, lowest, highest, "; declare a wider type");
  }
  try {
    encode_scalar(unknown ? Scalar{scalar.dtype, Expr(0)} : scalar, {});
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(guards.owner(), ": ", where, ": ", error.what(), "; change the value or the declared type");
  }
}

void require_tensor_map(Guards& guards, const TensorMap& map, const Buffer& buffer, const std::string& where) {
  const size_t rank = map.shape.size();
  const int64_t width = item_bytes(map.base.dtype);
  require_between(guards, where, "a tensor map's rank", rank, 1, 5);
  require_one_of(guards, where, "the element size", width, {1, 2, 4, 8});
  guards.require(Condition(map.box.size() == rank && map.strides_bytes.size() + 1 == rank),
                 where + ": a tensor map needs a box size for each dimension, and a stride for each but the last",
                 {{"rank", rank}, {"box sizes", map.box.size()}, {"strides", map.strides_bytes.size()}});
  require_one_of(guards, where, "swizzle", map.swizzle_bytes, {0, 32, 64, 128});
  require_one_of(guards, where, "l2_promotion", map.l2_promotion_bytes, {0, 64, 128, 256});
  guards.require(
      Condition(!map.fill_nan || (!is_integer(map.base.dtype) && width > 1 && map.base.dtype != DType::kComplex64)),
      concat(where, ": a tensor map of ", map.base.dtype, " cannot fill with NaN"));
  Expr end = map.base.offset_bytes + map.shape.back() * width;
  for (size_t axis = 0; axis < rank; ++axis) {
    require_between(guards, where, concat("shape[", axis, "]"), map.shape[axis], 1, int64_t{1} << 32);
    require_between(guards, where, concat("box[", axis, "]"), map.box[axis], 1, 256);
    if (axis + 1 == rank) break;
    const Expr& stride = map.strides_bytes[axis];
    guards.require((stride >= 0) & (stride < int64_t{1} << 40) & (stride % 16 == 0),
                   where + ": a tensor map's strides must be multiples of 16 bytes below 2^40; pad the rows",
                   {{concat("stride ", axis, " in bytes"), stride}});
    end = end + (map.shape[axis] - 1) * stride;
  }
  const int64_t row_bytes = map.box.back() * width;
  guards.require(Condition(row_bytes % 16 == 0 && (map.swizzle_bytes == 0 || row_bytes <= map.swizzle_bytes)),
                 where + ": a row of the box must be a multiple of 16 bytes, and no longer than the swizzle",
                 {{"row in bytes", row_bytes}, {"swizzle", map.swizzle_bytes}});
  if (map.overhangs) return;
  guards.require(end <= buffer.bytes(), concat(where, ": the tensor map reaches past the end of ", buffer.name),
                 {{"its end in bytes", end}, {"size in bytes", buffer.bytes()}});
}

}  // namespace cubind
