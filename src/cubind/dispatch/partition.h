// A call rearranged so that a framework can shard it, and the way back from a shard to the op's own operands.
//
// XLA cuts every operand of a call alike, along its first `leading_rank` dimensions, and leaves whole those of a lower
// rank. So each split becomes a leading dimension of every operand, while a layout keeps the memory as it was:
//
//   q [batch, len, heads, dim]   ->   [batch, kv_heads | 1, len, heads / kv_heads, dim]
//
// An input that all parts share is flat, and stays whole. One that is shared along some splits has copies there, one
// for each shard that there may be. They are outermost in memory, so that the op reads the first and sees no other.
//
// An output that is summed has a copy for each part. A shard writes its sum to the first of its own, the others are
// cleared, and the framework adds them all up.
#pragma once

#include <span>

#include "cubind/dispatch/split.h"
#include "cubind/plan/plan.h"

namespace cubind {

class Partition {
 public:
  /// One buffer of the rearranged call.
  struct Arrangement {
    std::vector<int64_t> shape;
    std::vector<int> order;   ///< The axes of `shape` as they lie in memory, outermost first.
    std::vector<int> copies;  ///< The axes that repeat the operand. They start `order`.
  };

  /// Memory that the op does not write, and that must hold zeros.
  struct Unwritten {
    void* data;
    int64_t bytes;
  };

  /// Nothing if there is no way to cut the call, or a size is not known. `operands` are the inputs, then the outputs.
  static std::optional<Partition> make(const std::vector<Spec>& operands, int input_count,
                                       const std::vector<Split>& splits, int64_t device_count);

  [[nodiscard]] int leading_rank() const { return static_cast<int>(parts_.size()); }
  /// The input to pass first, ahead of the others in their order. Where operands differ, XLA follows the first.
  [[nodiscard]] int guide() const { return guide_; }
  /// Of the inputs and the outputs, then of any scratch.
  [[nodiscard]] std::vector<Arrangement> arrangements() const;

  /// The specs of one shard's inputs, as the op sees them.
  [[nodiscard]] std::vector<Spec> shard_inputs() const;
  /// Adds the scratch of a Plan for `shard_inputs`, so that a shard has enough however the call is cut.
  void add_scratch(const Plan& plan, int64_t sm_count);

  /// Turns one shard's buffers into the op's operands, whose shapes then live in `shapes`.
  std::vector<Unwritten> restore(std::span<Tensor> tensors, size_t input_count,
                                 std::vector<std::vector<int64_t>>& shapes) const;

  /// A versioned format, with all that `restore` needs.
  [[nodiscard]] std::string serialize() const;
  static Partition deserialize(std::string_view bytes);

 private:
  struct View {
    DType dtype = DType::kUint8;
    std::vector<int64_t> part_shape;  ///< The op's operand, for one part of every split.
    std::vector<int> axes;            ///< By split.

    [[nodiscard]] std::vector<int64_t> shape_for(std::span<const int64_t> parts) const;
    [[nodiscard]] int cut_count() const;
  };

  [[nodiscard]] Arrangement arrange(const View& view, bool is_input) const;
  /// Every way in which the devices can share out the parts, as the parts that one shard gets.
  [[nodiscard]] std::vector<std::vector<int64_t>> possible_shards() const;

  std::vector<int64_t> parts_;
  std::vector<View> views_;
  int input_count_ = 0;
  int guide_ = 0;
  int64_t device_count_ = 1;
};

}  // namespace cubind
