// The environment variables. Nothing else reads the environment. Each call reads it afresh; an empty variable counts
// as unset, and an unknown value throws InvalidArgument.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cubind/base/emulation.h"

namespace cubind {

enum class FallbackPolicy : uint8_t { kIgnore, kWarn, kError };

/// The settings that decide which Plan an op gets.
struct PlanSettings {
  std::string backend = "auto";                        ///< CUBIND_BACKEND
  FallbackPolicy on_fallback = FallbackPolicy::kWarn;  ///< CUBIND_ON_FALLBACK
  std::optional<Arch> arch;                            ///< CUBIND_ARCH
  bool use_tunings = true;                             ///< CUBIND_TUNINGS
  std::optional<std::filesystem::path> tuning_dir;     ///< CUBIND_TUNING_DIR
  std::optional<Emulation> emulation;                  ///< Of arrays on the CPU; see emulation_setting.

  static PlanSettings from_environment();
  /// With `arch` set to that of the emulation, if there is one.
  [[nodiscard]] PlanSettings for_emulator() const;
};

/// That of the thread's innermost EmulationScope, or else CUBIND_EMULATE.
std::optional<Emulation> emulation_setting();

/// Takes the place of CUBIND_EMULATE for this thread, until it is destroyed on the same thread.
class EmulationScope {
 public:
  explicit EmulationScope(const std::optional<Emulation>& emulation);
  EmulationScope(const EmulationScope&) = delete;
  EmulationScope& operator=(const EmulationScope&) = delete;
  ~EmulationScope();

 private:
  std::string outer_;
};

/// The text of every CUBIND_ variable and of the thread's EmulationScope, and whether it is still that: a test that is
/// cheap enough for each launch.
std::string raw_settings();
bool raw_settings_are(std::string_view raw);

/// CUBIND_CACHE_DIR, or `cubind` under the XDG cache folder. Nothing if the user has no home.
std::optional<std::filesystem::path> cache_dir_setting();

/// CUBIND_CACHE_LIMIT, in bytes. Nothing if there is to be no limit.
std::optional<int64_t> cache_limit_setting();

/// A size with its unit, such as "500MB" or "1.5 GiB". `what` starts the message if it is none.
int64_t parse_bytes(std::string_view text, std::string_view what);

/// CUBIND_NVRTC_PATH: the NVRTC library to use, and no other.
std::optional<std::filesystem::path> nvrtc_path_setting();

/// CUBIND_CUTLASS_PATH: the CUTLASS to use, and no other.
std::optional<std::filesystem::path> cutlass_path_setting();

/// TMPDIR, or /tmp.
std::filesystem::path temporary_dir_setting();

/// CUDA_HOME and CUDA_PATH, or if neither is set, the usual place of a toolkit.
std::vector<std::filesystem::path> toolkit_roots_setting();

/// The variables that change what nvcc makes, as text for a cache key.
std::string nvcc_variables_setting();

/// The folders of PATH.
std::vector<std::filesystem::path> program_dirs_setting();

}  // namespace cubind
