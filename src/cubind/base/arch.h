// GPU architectures, and what planning knows of a card.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace cubind {

struct Arch {
  int sm = 0;       ///< 90 for sm_90a.
  char suffix = 0;  ///< 'a' for features of this architecture alone, 'f' for those of its family, or 0.
  /// Kernels that are compiled for it are PTX with line information, which the emulator runs. Its name is the same.
  bool is_emulated = false;

  /// Takes "sm_90a", "sm90", "90a", "9.0" and "compute_90", in any letter case.
  static Arch parse(std::string_view text);
  /// With every feature that a card of this compute capability has.
  static Arch of_card(int sm);

  [[nodiscard]] std::string name() const;
  bool operator==(const Arch&) const = default;
};

/// The most shared memory that one block can have on sm_90.
inline constexpr int kHopperSmemBytes = 227 * 1024;

struct DeviceInfo {
  std::string name;
  Arch arch;
  int sm_count = 0;
  int64_t smem_bytes = 0;  ///< The most shared memory that one block can have.

  /// The most thread blocks that the library's kernels put in a cluster. CUDA promises 8, and Hopper takes 16.
  [[nodiscard]] int largest_cluster() const;

  /// For planning with no card present. Its sm_count is an upper bound, so scratch sized by it is enough.
  static DeviceInfo typical(Arch arch);
};

}  // namespace cubind
