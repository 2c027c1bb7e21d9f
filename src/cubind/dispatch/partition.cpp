#include "cubind/dispatch/partition.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "cubind/base/error.h"

namespace cubind {
namespace {

constexpr Format kPartitionFormat = {.magic = "cubind-part\n", .version = 1, .title = "partition of a call"};
constexpr int64_t kSumBytesPerDevice = 64 << 20;

int64_t product_of(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

/// XLA pads a dimension that the shards do not divide. A shard that is all padding is dropped, but one that is partly
/// padding would add that to its sum.
bool never_mixes_with_padding(int64_t parts, int64_t device_count) {
  for (int64_t shards = 2; shards < parts; ++shards) {
    if (device_count % shards == 0 && parts % divide_up(parts, shards) != 0) return false;
  }
  return true;
}

/// Each part costs a copy of the sums, so a split keeps only as many as devices can use, and as memory allows.
std::vector<Split> for_sums(const std::vector<Split>& splits, int input_count, int64_t sum_bytes,
                            int64_t device_count) {
  int64_t copies_left = device_count * std::max<int64_t>(1, kSumBytesPerDevice / sum_bytes);
  std::vector<Split> coarser;
  for (const Split& split : splits) {
    if (std::ranges::count(std::span(split.axes).subspan(input_count), kShared) == 0) {
      coarser.push_back(split);
      continue;
    }
    const int64_t most = std::gcd(split.parts.evaluate({}), device_count);
    int64_t parts = std::min(most, copies_left);
    while (most % parts != 0 || !never_mixes_with_padding(parts, device_count)) --parts;
    copies_left /= parts;
    if (parts > 1) coarser.push_back({.parts = parts, .axes = split.axes});
  }
  return coarser;
}

}  // namespace

std::vector<int64_t> Partition::View::shape_for(std::span<const int64_t> parts) const {
  std::vector<int64_t> shape = part_shape;
  for (size_t split = 0; split < axes.size(); ++split) {
    if (axes[split] != kShared) shape[axes[split]] *= parts[split];
  }
  return shape;
}

int Partition::View::cut_count() const { return static_cast<int>(axes.size() - std::ranges::count(axes, kShared)); }

std::optional<Partition> Partition::make(const std::vector<Spec>& operands, int input_count,
                                         const std::vector<Split>& splits, int64_t device_count) {
  if (splits.empty() || device_count <= 1) return std::nullopt;
  Partition partition;
  partition.input_count_ = input_count;
  partition.device_count_ = device_count;
  for (const Spec& operand : operands) {
    View& view = partition.views_.emplace_back(View{.dtype = operand.dtype});
    for (const Expr& dim : operand.shape) {
      // An empty operand has no size from which to tell the number of parts.
      if (dim.known().value_or(0) == 0) return std::nullopt;
      view.part_shape.push_back(dim.evaluate({}));
    }
  }
  int64_t sum_bytes = 0;
  for (size_t at = input_count; at < operands.size(); ++at) {
    const auto sums_it = [&](const Split& split) { return split.axes.at(at) == kShared; };
    if (std::ranges::any_of(splits, sums_it)) sum_bytes += operands[at].bytes().evaluate({});
  }
  const std::vector<Split> used = sum_bytes == 0 ? splits : for_sums(splits, input_count, sum_bytes, device_count);
  if (used.empty()) return std::nullopt;
  for (const Split& split : used) {
    const int64_t parts = partition.parts_.emplace_back(split.parts.evaluate({}));
    for (size_t at = 0; at < operands.size(); ++at) {
      View& view = partition.views_[at];
      const int axis = view.axes.emplace_back(split.axes.at(at));
      if (axis != kShared) view.part_shape.at(axis) /= parts;
    }
  }
  const auto inputs = std::span(partition.views_).first(input_count);
  partition.guide_ = static_cast<int>(std::ranges::max_element(inputs, {}, &View::cut_count) - inputs.begin());
  // A flat input stays whole only if its rank is below the leading one.
  if (used.size() == 1 && std::ranges::any_of(inputs, [](const View& view) { return view.cut_count() == 0; })) {
    partition.parts_.push_back(1);
    for (View& view : partition.views_) view.axes.push_back(kShared);
  }
  return partition;
}

Partition::Arrangement Partition::arrange(const View& view, bool is_input) const {
  if (view.cut_count() == 0 && is_input) return {.shape = {product_of(view.part_shape)}, .order = {0}};
  // With no axis of its own, a sum could not be told from a buffer that stays whole.
  if (view.cut_count() == 0 && view.part_shape.size() != 1) {
    return arrange({.part_shape = {product_of(view.part_shape)}, .axes = view.axes}, false);
  }
  Arrangement result;
  for (int split = 0; split < leading_rank(); ++split) {
    const bool shared = view.axes[split] == kShared;
    result.shape.push_back(shared ? std::min(parts_[split], device_count_) : parts_[split]);
    if (shared) result.copies.push_back(split);
  }
  result.order = result.copies;
  for (int axis = 0; axis < static_cast<int>(view.part_shape.size()); ++axis) {
    for (int split = 0; split < leading_rank(); ++split) {
      if (view.axes[split] == axis) result.order.push_back(split);
    }
    result.order.push_back(leading_rank() + axis);
    result.shape.push_back(view.part_shape[axis]);
  }
  return result;
}

std::vector<Partition::Arrangement> Partition::arrangements() const {
  std::vector<Arrangement> all;
  all.reserve(views_.size());
  for (const View& view : views_) all.push_back(arrange(view, std::ssize(all) < input_count_));
  return all;
}

std::vector<Spec> Partition::shard_inputs() const {
  // All sizes along a split derive from one axis, so that the op can tell that they agree.
  std::vector<std::optional<Expr>> parts(parts_.size());
  std::vector<Spec> specs;
  for (int input = 0; input < input_count_; ++input) {
    const View& view = views_[input];
    Spec& spec = specs.emplace_back(Spec{{view.part_shape.begin(), view.part_shape.end()}, view.dtype});
    for (int split = 0; split < leading_rank(); ++split) {
      const int axis = view.axes[split];
      if (axis == kShared) continue;
      const Expr count = parts[split].value_or(Expr::dim(input, axis) / view.part_shape[axis]);
      parts[split] = count;
      spec.shape[axis] = count * view.part_shape[axis];
    }
  }
  return specs;
}

std::vector<std::vector<int64_t>> Partition::possible_shards() const {
  // Each holds the devices that are left, and the parts so far.
  std::set<std::pair<int64_t, std::vector<int64_t>>> ways = {{device_count_, {}}};
  for (const int64_t parts : parts_) {
    decltype(ways) longer;
    for (const auto& [devices, start] : ways) {
      for (int64_t shards = 1; shards <= devices; ++shards) {
        if (devices % shards != 0) continue;
        std::vector<int64_t> shard = start;
        shard.push_back(divide_up(parts, shards));
        longer.emplace(devices / shards, std::move(shard));
      }
    }
    ways = std::move(longer);
  }
  std::vector<std::vector<int64_t>> shards;
  shards.reserve(ways.size());
  for (const auto& [devices, shard] : ways) shards.push_back(shard);
  return shards;
}

void Partition::add_scratch(const Plan& plan, int64_t sm_count) {
  const std::vector<std::vector<int64_t>> shards = possible_shards();
  for (const Buffer& buffer : plan.buffers()) {
    if (buffer.role != Buffer::Role::kScratch) continue;
    int64_t part_bytes = 1;
    for (const std::vector<int64_t>& shard : shards) {
      std::vector<std::vector<int64_t>> shapes(input_count_);
      for (int input = 0; input < input_count_; ++input) shapes[input] = views_[input].shape_for(shard);
      const std::vector<std::span<const int64_t>> spans(shapes.begin(), shapes.end());
      const int64_t bytes = buffer.bytes().evaluate({.shapes = spans, .sm_count = sm_count});
      part_bytes = std::max(part_bytes, divide_up(bytes, product_of(shard)));
    }
    views_.push_back({.part_shape = {part_bytes}, .axes = std::vector<int>(parts_.size(), 0)});
  }
}

std::vector<Partition::Unwritten> Partition::restore(std::span<Tensor> tensors, size_t input_count,
                                                     std::vector<std::vector<int64_t>>& shapes) const {
  if (tensors.size() != views_.size()) {
    throw InvalidArgument("a partition of ", views_.size(), " buffers came with ", tensors.size());
  }
  std::rotate(tensors.begin(), tensors.begin() + 1, tensors.begin() + guide_ + 1);
  shapes.resize(tensors.size());
  std::vector<Unwritten> unwritten;
  for (size_t at = 0; at < tensors.size(); ++at) {
    const View& view = views_[at];
    Tensor& tensor = tensors[at];
    const size_t leading = std::min(parts_.size(), tensor.shape.size());
    // Should XLA ever cut another dimension, that must be an error and not a wrong answer.
    const auto own = tensor.shape.subspan(view.cut_count() == 0 && at < input_count ? 0 : leading);
    const bool whole = view.cut_count() == 0 ? product_of(own) == product_of(view.part_shape)
                                             : std::ranges::equal(own, view.part_shape);
    if (!whole) {
      throw InvalidArgument("buffer ", at, " of a sharded call is ", tensor.spec(), ", but one part of it is [",
                            join(view.part_shape), "]");
    }
    shapes[at] = view.shape_for(tensor.shape);
    const int64_t written = product_of(shapes[at]);
    if (const int64_t rest = product_of(tensor.shape) - written; at >= input_count && rest > 0) {
      const int64_t width = item_bytes(tensor.dtype);
      unwritten.push_back({static_cast<std::byte*>(tensor.data) + written * width, rest * width});
    }
    tensor.shape = shapes[at];
  }
  return unwritten;
}

std::string Partition::serialize() const {
  ArchiveWriter out(kPartitionFormat);
  out.count(parts_.size());
  for (const int64_t parts : parts_) out.integer(parts);
  out.count(views_.size());
  for (const View& view : views_) {
    out.count(view.part_shape.size());
    for (const int64_t size : view.part_shape) out.integer(size);
    for (const int axis : view.axes) out.integer(axis);
  }
  out.integer(guide_);
  return std::move(out).finish();
}

Partition Partition::deserialize(std::string_view bytes) {
  ArchiveReader in(kPartitionFormat, bytes);
  Partition partition;
  partition.parts_.resize(in.count(kMaxRank));
  for (int64_t& parts : partition.parts_) parts = in.integer(1, INT64_MAX);
  partition.views_.resize(in.count(kMaxBuffers));
  for (View& view : partition.views_) {
    view.part_shape.resize(in.count(kMaxRank));
    int64_t elements = 1;
    for (int64_t& size : view.part_shape) {
      size = in.integer(1, INT64_MAX / elements);
      elements *= size;
    }
    view.axes.resize(partition.parts_.size());
    for (int& axis : view.axes) axis = static_cast<int>(in.integer(kShared, std::ssize(view.part_shape) - 1));
  }
  partition.guide_ = static_cast<int>(in.integer(0, std::ssize(partition.views_) - 1));
  in.finish();
  return partition;
}

}  // namespace cubind
