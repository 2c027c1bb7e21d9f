// A Plan as a file.
#pragma once

#include "cubind/base/files.h"
#include "cubind/plan/plan.h"

namespace cubind {

inline void save_plan(const Plan& plan, const std::filesystem::path& path) { write_file(path, plan.serialize()); }

/// The file holds GPU code, so trust it as you would a program. A damaged one throws InvalidArgument.
inline Plan load_plan(const std::filesystem::path& path) { return Plan::deserialize(read_file(path, kMaxPlanBytes)); }

}  // namespace cubind
