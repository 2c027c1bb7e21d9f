// Checks a launch's arguments against the kernel's declaration, and lays them out.
#pragma once

#include "cubind/plan/plan.h"

namespace cubind {

inline constexpr int kMaxStructDepth = 16;

/// Records in `plan` the alignment that vector pointers need.
std::vector<PackedArgument> pack_arguments(Plan& plan, const Kernel& kernel, const std::vector<Argument>& args);

}  // namespace cubind
