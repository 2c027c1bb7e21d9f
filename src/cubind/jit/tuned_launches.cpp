#include "cubind/jit/tuned_launches.h"

#include "cubind/base/parallel.h"

namespace cubind {

void compile_and_launch(std::vector<TunedLaunch> launches, Arch arch, Plan& plan) {
  arch.suffix = Arch::of_card(arch.sm).suffix;  // They need every feature of the card.
  parallel_for(std::ssize(launches), [&](int64_t index) {
    TunedLaunch& step = launches[index];
    if (step.header.empty()) return;
    step.launch.kernel = tuned_binary(step.header, step.kernel, arch, step.constants, step.definitions).kernel();
  });
  for (const TunedLaunch& step : launches) plan.launch(step.launch);
}

}  // namespace cubind
