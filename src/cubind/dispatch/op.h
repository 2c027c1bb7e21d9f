// What a library op provides, and the registry of them all.
#pragma once

#include <functional>
#include <optional>

#include "cubind/dispatch/split.h"
#include "cubind/plan/plan.h"

namespace cubind {

/// The host memory of a call's inputs and outputs, by name.
class HostTensors {
 public:
  void add(std::string name, void* data) { data_.emplace(std::move(name), data); }

  /// Null for an optional operand that was left out.
  template <class Element = void>
  [[nodiscard]] Element* get(std::string_view name) const {
    const auto found = data_.find(name);
    return found == data_.end() ? nullptr : static_cast<Element*>(found->second);
  }

 private:
  std::map<std::string, void*, std::less<>> data_;
};

struct GpuBackend {
  std::string name;  ///< "tuned" or "portable".
  /// The reason to decline, if there is one.
  std::function<std::optional<std::string>(const Call&, const DeviceInfo&)> why_not;
  /// Adds scratch and steps to a Plan that has the inputs and outputs already. It never launches.
  std::function<void(const Call&, const DeviceInfo&, Plan&)> plan;
};

/// The reason to decline a card that is older than `lowest_sm`.
std::optional<std::string> why_too_old(const DeviceInfo& gpu, int lowest_sm);

/// A setting of the tuned backend that changes speed but not results.
struct Knob {
  std::string name;
  std::vector<int64_t> choices;
};

/// The declaration of a library op. Its checks, its outputs' specs, its sharding, its gradient and its tuning keys
/// follow from this. Sizes may be unknown until launch: never branch on one.
struct Op {
  std::string name;
  std::vector<AttributeRule> attributes;
  /// It may read the call's attributes and the names of its inputs, but not their specs.
  std::function<OperandRules(const Call&)> operands;
  /// Optional. Checks what the rules cannot say, and sets the axes that no input has.
  std::function<void(const Call&, Sizes&, Guards&)> check;
  /// True if a leading dimension of size 1 stands for any size, so that vmap need not copy what it does not map.
  bool broadcasts = false;
  /// Optional. The named axes along which sharding needs no communication, as it never does along leading ones.
  std::function<std::vector<Independent>(const Call&, const Sizes&)> independent;
  /// Optional. Every named axis that can be cut, for a framework that tells the op its shards. An output that lacks one
  /// is summed over it. With the flag shards_sum, such an axis takes the place of `independent`.
  std::function<std::vector<Independent>(const Call&)> factors;
  /// The op that gives its gradients, if there is one. dispatch/gradient.h says how the two connect.
  std::string backward;

  /// Gets a call that has passed the checks, in which every size is known. It writes every output byte.
  std::function<void(const Call&, const HostTensors&)> run_cpu;
  std::vector<GpuBackend> gpu_backends;  ///< Best first.
  std::vector<Knob> knobs;
  /// Optional. Replaces the inputs' specs and the attributes as what tells problems apart in a tuning table.
  std::function<std::vector<std::string>(const Call&)> tuning_key;
  /// Its first output is its first input, changed, and eager frameworks pass one tensor for both. `run_cpu` must copy
  /// if they differ, and follow `Call::strides` if they do not. If another input is empty, nothing changes.
  bool in_place = false;
};

/// Each op's op.cpp calls this while the library loads. Returns true.
bool register_op(Op op);
const Op& find_op(std::string_view name);
std::vector<std::string> op_names();

/// These check the call. Conditions on sizes that are not known yet go to `guards`.
OperandRules operands_of(const Call& call);
Sizes sizes_of(const Call& call, const OperandRules& operands, Guards& guards);
Sizes sizes_of(const Call& call);

}  // namespace cubind
