// One launch: its memory, and the host threads that run its clusters.
#pragma once

#include <atomic>
#include <mutex>
#include <span>

#include "cubind/emulator/emulator.h"
#include "cubind/emulator/program.h"
#include "cubind/emulator/races.h"

namespace cubind::emulator {

using Coordinates = std::array<uint32_t, 3>;

constexpr int64_t volume_of(const Coordinates& sizes) { return int64_t{sizes[0]} * sizes[1] * sizes[2]; }

constexpr Coordinates coordinates_of(int64_t index, const Coordinates& sizes) {
  return {static_cast<uint32_t>(index % sizes[0]), static_cast<uint32_t>(index / sizes[0] % sizes[1]),
          static_cast<uint32_t>(index / sizes[0] / sizes[1])};
}

/// Guards writable global memory and its traces. It is held for a few instructions.
class alignas(64) LineLock {
 public:
  void lock();
  void unlock() { is_held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> is_held_ = false;
};

struct TracedRegion {
  const Region* region = nullptr;
  Zeroed<Trace> traces;
  int64_t traced_bytes = 0;
};

class Grid {
 public:
  Grid(const Program& program, const LaunchSizes& sizes, void** args, std::span<const Region> buffers,
       const DeviceInfo& gpu, const Options& options);

  /// No more than `resident_clusters` have started and not ended at any time.
  void run(int64_t resident_clusters);

  /// Null if the window has none.
  [[nodiscard]] const TracedRegion* region_at(uint64_t address) const {
    const uint64_t window = window_of(address);
    const auto& regions = window < kFirstVariableWindow ? buffers_ : variables_;
    const uint64_t index = window - (window < kFirstVariableWindow ? kArgumentWindow : kFirstVariableWindow);
    return index < regions.size() ? &regions[index] : nullptr;
  }
  LineLock& lock_of(uint64_t address) { return locks_[(address / 128 + window_of(address)) % locks_.size()]; }
  /// The place in the grid of a cluster's block.
  [[nodiscard]] Coordinates block_at(uint32_t cluster, int rank) const;
  void print(std::string_view text);
  [[nodiscard]] const std::string& printed() const { return printed_; }

  const Program& program;
  const LaunchSizes& sizes;
  const DeviceInfo& gpu;
  const Options& options;
  Coordinates clusters;
  int block_threads;
  int block_warps;
  int cluster_blocks;
  /// For each cluster, the time of its last fence that other clusters can see.
  std::vector<std::atomic<Time>> released_until;

 private:
  [[nodiscard]] TracedRegion traced(const Region& region) const;

  std::vector<std::byte> argument_bytes_;
  std::array<uint32_t, 2> grid_barrier_words_{};
  Region arguments_;
  Region grid_barrier_;
  std::vector<TracedRegion> buffers_;
  std::vector<TracedRegion> variables_;
  std::vector<LineLock> locks_;
  std::mutex printing_;
  std::string printed_;
};

}  // namespace cubind::emulator
