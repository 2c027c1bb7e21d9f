#include "cubind/ops/attention/sparse/sm90/staged_array.h"

#include <algorithm>
#include <array>

namespace cubind::attention {
namespace {

bool reads_score_matrix(const Problem& problem, const Functions& functions, const ir::Node& load) {
  const ir::Program& program = functions.program;
  const bool holds_integers = load.type == ir::Type::kInt || load.type == ir::Type::kLong;
  if (load.kind != ir::Kind::kLoad || holds_integers || load.operands.size() < 2) return false;
  const auto indexed_by = [&](int from_end) {
    return program[program[load.operands.rbegin()[from_end]].operands[0]].kind;
  };
  const auto is_of_head = [&](ir::Id index) { return program[index].label() == ir::Label::kHead; };
  const auto sizes = functions.arrays[load.array].shape.rbegin();
  return indexed_by(0) == ir::Kind::kKey && indexed_by(1) == ir::Kind::kQuery &&
         std::all_of(load.operands.begin(), load.operands.end() - 2, is_of_head) &&
         ((sizes[0] >= problem.kv_len) & (sizes[1] >= problem.q_len)).surely();
}

}  // namespace

std::optional<StagedArray> staged_array(const Problem& problem) {
  const Functions functions = functions_of(problem.call);
  for (const ir::Id id : functions.program.needed_by(std::array{functions.score, functions.visible})) {
    if (!reads_score_matrix(problem, functions, functions.program[id])) continue;
    const std::string& name = functions.arrays[functions.program[id].array].name;
    const Spec& spec = problem.call.input(name);
    const auto bytes = static_cast<int>(item_bytes(spec.dtype));
    const auto is_aligned = [&](const Expr& keys) { return (keys * bytes % 16 == 0).surely(); };
    const bool needs_copy =
        !is_aligned(spec.shape.back()) || (has_fixed_padding(problem) && !is_aligned(problem.kv_len));
    // Copying an array that is read only once costs as much as it saves.
    const Expr scores = product(problem.batch) * problem.heads * problem.q_len * problem.kv_len;
    if (((scores > 0) & (needs_copy ? 2 * spec.size() <= scores : spec.size() > 0)).surely()) {
      return StagedArray{id, name, bytes, needs_copy};
    }
  }
  return std::nullopt;
}

bool has_fixed_padding(const Problem& problem) {
  return !problem.has_offsets() && !problem.call.has_input("kv_lengths") && !problem.call.has_input("kv_block_sizes");
}

TensorMap staged_map(const Buffer& buffer) {
  const Shape& shape = buffer.shape;
  Pointer base = pointer_to(buffer);
  if (buffer.dtype == DType::kBool) base.dtype = DType::kUint8;
  return {.base = base,
          .shape = {product(std::span(shape).first(shape.size() - 2)), shape.rbegin()[1], shape.back()},
          .box = {1, 64, 128 / item_bytes(buffer.dtype)},
          .swizzle_bytes = 128};
}

}  // namespace cubind::attention
