// The launches of a tuned backend that has several kernels, which it pays to compile side by side.
#pragma once

#include "cubind/jit/library_kernels.h"
#include "cubind/plan/plan.h"

namespace cubind {

/// A launch that still lacks its kernel, and the arguments of `tuned_binary` that give it.
/// Without a header, the launch has its kernel already.
struct TunedLaunch {
  std::string header;
  std::string kernel;
  std::vector<Constants> constants;
  Launch launch;
  std::string definitions{};
};

/// Adds the launches to the Plan, in their order.
void compile_and_launch(std::vector<TunedLaunch> launches, Arch arch, Plan& plan);

}  // namespace cubind
