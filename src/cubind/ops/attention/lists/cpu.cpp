#include <algorithm>

#include "cubind/base/parallel.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/attention/lists/bounds.cuh"
#include "cubind/ops/attention/lists/problem.h"

namespace cubind::attention::lists {
namespace {

using ir::Bounds;
using ir::Interpreter;

Bounds bounds_of_lanes(const Interpreter& interpreter, ir::Id id, int count) {
  const auto [low, high] = std::ranges::minmax(std::span(interpreter.bits(id)).first(count));
  return {ir::saturated(low), ir::saturated(high)};
}

/// The blocks of one head of one batch entry.
class HostHead {
 public:
  HostHead(const Call& call, const HostTensors& tensors, const Problem& problem, int64_t index)
      : problem_(problem),
        program_(problem.functions.program),
        head_(static_cast<int>(index % value_of(problem.heads))),
        batch_(static_cast<int>(index / value_of(problem.heads) % value_of(problem.batch))),
        q_len_(static_cast<int>(value_of(problem.q_len))),
        kv_len_(static_cast<int>(value_of(problem.kv_len))) {
    arrays_ = host_arrays(problem.functions, [&](const std::string& name) {
      const Spec& spec = call.input(name);
      int64_t entry = index / value_of(problem.heads * problem.batch);
      int64_t offset = 0;
      for (int axis = call.mapped_rank; axis-- > 0; entry /= value_of(problem.mapped[axis])) {
        const int64_t at = spec.shape[axis].is(1) ? 0 : entry % value_of(problem.mapped[axis]);
        offset += at * value_of(product(std::span(spec.shape).subspan(axis + 1)));
      }
      return tensors.get<std::byte>(name) + offset * item_bytes(spec.dtype);
    });
    measure(Interpreter::Side::kQueries, q_len_);
    measure(Interpreter::Side::kKeys, kv_len_);
  }

  /// Calls `visit(kv_block, is_whole)` for the blocks in which a key is visible, in rising order.
  void for_each_listed(int q_block, const std::function<void(int, bool)>& visit) const {
    Interpreter exact(program_, std::span(&problem_.functions.visible, 1), arrays_, Interpreter::Side::kKeys);
    std::vector<Bounds> bounds(program_.size());
    for (int kv_block = 0; kv_block * problem_.block_size < kv_len_; ++kv_block) {
      Bounds visible = bound(q_block, kv_block, bounds);
      if (visible.low != visible.high) visible = decide(q_block, kv_block, exact);
      if (visible.high != 0) visit(kv_block, visible.low != 0);
    }
  }

 private:
  [[nodiscard]] bool is_of_keys(ir::Id id) const { return program_[id].label() == ir::Label::kColumn; }

  void measure(Interpreter::Side side, int length) {
    std::vector<ir::Id> own = problem_.measured;
    std::erase_if(own, [&](ir::Id id) { return is_of_keys(id) != (side == Interpreter::Side::kKeys); });
    Interpreter interpreter(program_, own, arrays_, side);
    for (int first = 0; first < length; first += Interpreter::kLanes) {
      const int count = std::min(Interpreter::kLanes, length - first);
      interpreter.start(batch_, head_, first, count);
      for (const ir::Id id : own) {
        const Bounds found = bounds_of_lanes(interpreter, id, count);
        std::vector<Bounds>& blocks = measures_[id];
        if (first % problem_.block_size == 0) blocks.push_back(found);
        blocks.back() = hull(blocks.back(), found);
      }
    }
  }

  Bounds bound(int q_block, int kv_block, std::vector<Bounds>& bounds) const {
    for (const auto& [id, blocks] : measures_) bounds[id] = blocks[is_of_keys(id) ? kv_block : q_block];
    for (const ir::Id id : problem_.steps) {
      const ir::Node& node = program_[id];
      const bool is_bool = node.type == ir::Type::kBool;
      if (node.kind == ir::Kind::kConstant) {
        bounds[id] = {node.bits, node.bits};
      } else if (node.kind == ir::Kind::kDiagonal) {
        bounds[id] = ir::diagonals_of(q_block, kv_block, problem_.block_size);
      } else if (problem_.is_opaque(id)) {
        bounds[id] = ir::unbounded(is_bool);
      } else {
        const auto at = [&](size_t place) {
          return place < node.operands.size() ? bounds[node.operands[place]] : Bounds{};
        };
        bounds[id] = problem_.reads_longs(node) ? ir::bound_longs(node.kind, is_bool, at(0), at(1), at(2))
                                                : ir::bound(node.kind, is_bool, at(0), at(1), at(2));
      }
    }
    return bounds[problem_.functions.visible];
  }

  Bounds decide(int q_block, int kv_block, Interpreter& exact) const {
    const int size = problem_.block_size;
    Bounds seen = {1, 0};
    for (int key = kv_block * size; key < std::min(kv_len_, (kv_block + 1) * size); key += Interpreter::kLanes) {
      const int count = std::min(Interpreter::kLanes, kv_len_ - key);
      exact.start(batch_, head_, key, count);
      for (int query = q_block * size; query < std::min(q_len_, (q_block + 1) * size); ++query) {
        exact.run_row(query);
        seen = hull(seen, bounds_of_lanes(exact, problem_.functions.visible, count));
        if (seen.low < seen.high) return seen;
      }
    }
    return seen;
  }

  const Problem& problem_;
  const ir::Program& program_;
  int head_, batch_, q_len_, kv_len_;
  std::vector<ir::HostArray> arrays_;
  std::map<ir::Id, std::vector<Bounds>> measures_;
};

}  // namespace

void run_on_cpu(const Call& call, const HostTensors& tensors) {
  const Problem problem(call);
  const int64_t q_blocks = value_of(problem.q_blocks);
  const int64_t kv_words = value_of(problem.kv_words);
  const int64_t max_count = value_of(problem.max_count);
  parallel_for(value_of(product(problem.mapped) * problem.batch * problem.heads), [&](int64_t index) {
    const HostHead head(call, tensors, problem, index);
    parallel_for(q_blocks, [&](int64_t q_block) {
      const int64_t list = index * q_blocks + q_block;
      const std::span indices(tensors.get<int32_t>("indices") + list * max_count, max_count);
      const std::span words(tensors.get<uint32_t>("whole_blocks") + list * kv_words, kv_words);
      std::ranges::fill(indices, -1);
      std::ranges::fill(words, 0);
      int32_t count = 0;
      head.for_each_listed(static_cast<int>(q_block), [&](int kv_block, bool is_whole) {
        if (count < max_count) indices[count] = kv_block;
        ++count;
        if (is_whole) words[kv_block / 32] |= 1U << kv_block % 32;
      });
      tensors.get<int32_t>("counts")[list] = count;
    });
  });
}

}  // namespace cubind::attention::lists
