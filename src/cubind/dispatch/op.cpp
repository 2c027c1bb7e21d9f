#include "cubind/dispatch/op.h"

#include "cubind/base/error.h"

namespace cubind {
namespace {

/// Never destroyed: a framework's threads may still run an op while the process exits.
std::map<std::string, Op, std::less<>>& registry() {
  static auto* ops = new std::map<std::string, Op, std::less<>>;
  return *ops;
}

}  // namespace

bool register_op(Op op) {
  std::string name = op.name;
  return registry().emplace(std::move(name), std::move(op)).second;
}

const Op& find_op(std::string_view name) {
  const auto found = registry().find(name);
  if (found == registry().end()) throw InvalidArgument("there is no op ", name, "; the ops are ", join(op_names()));
  return found->second;
}

std::vector<std::string> op_names() {
  std::vector<std::string> names;
  for (const auto& [name, op] : registry()) names.push_back(name);
  return names;
}

}  // namespace cubind
