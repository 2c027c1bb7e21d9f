// The GPU that the emulator stands in for, and how it runs kernels.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "cubind/base/arch.h"

namespace cubind {

struct Emulation {
  Arch arch = Arch::of_card(90);
  /// Decides the order of warps, and when asynchronous operations finish.
  int64_t seed = 0;
  /// Whether to look for races, missing fences and reads of unwritten shared memory.
  bool check_races = true;
  /// A launch is stopped when its warps have run this many instructions and no thread block has finished.
  int64_t max_instructions = int64_t{1} << 27;
  /// By default, that of the architecture's largest card. With few, a persistent kernel loops at small shapes.
  std::optional<int> sm_count;

  /// Takes an architecture and then any of the fields, as in "sm_90a,seed=3,check_races=off". "off" gives nothing.
  static std::optional<Emulation> parse(std::string_view text);
  /// What `parse` takes.
  [[nodiscard]] std::string text() const;

  /// The card to plan for. Compile kernels for its `arch`.
  [[nodiscard]] DeviceInfo gpu() const;
};

}  // namespace cubind
