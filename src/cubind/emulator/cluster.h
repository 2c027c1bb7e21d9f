// The blocks of one cluster, which one host thread runs in a seeded order. Without clusters, that is one block.
#pragma once

#include <random>
#include <unordered_map>

#include "cubind/emulator/barriers.h"
#include "cubind/emulator/grid.h"

namespace cubind::emulator {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kNamedBarriers = 16;

enum class ByteState : uint8_t { kAbsent, kUnwritten, kWritten };

struct Block {
  int rank = 0;
  Coordinates place{};
  int first_warp = 0;
  int living_warps = 0;
  std::vector<std::byte> memory;
  std::vector<ByteState> states;
  Trace* traces = nullptr;
  std::map<uint32_t, NamedBarrier> barriers;
  /// For each warpgroup, the warps that wait for the others at a wgmma, in the order of their coming.
  std::array<std::vector<Warp*>, 8> at_wgmma;
};

/// An asynchronous operation, whose effects are held back until it lands.
struct Transfer {
  std::function<void()> effect;

  void land() {
    if (effect) std::exchange(effect, nullptr)();
  }
};

/// The large arrays, which a host thread's next cluster takes over as they are.
struct Storage {
  Zeroed<uint64_t> registers;
  Zeroed<Trace> traces;
};

class Cluster {
 public:
  enum class State : uint8_t { kWorking, kSpinning, kEnded };
  /// The agents that each warp has, besides its threads.
  enum class Helper : uint8_t { kCopies, kBulkReads, kBulkWrites, kProducts, kCount };

  Cluster(Grid& grid, uint32_t index, Storage storage);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;

  /// Runs for a while.
  State run();
  [[nodiscard]] bool has_ended() const { return living_warps_ == 0; }
  Storage take_storage() { return std::move(storage_); }
  [[noreturn]] void report_endless() const;

  std::span<Warp> warps_of(const Block& block) { return std::span(warps).subspan(block.first_warp, grid.block_warps); }
  [[nodiscard]] Agent helper(Helper kind, int warp) const;
  Agent new_agent();

  /// It lands at once, or much later.
  std::shared_ptr<Transfer> start(std::function<void()> effect);
  void note_exit(Warp& warp);
  void note_progress() { idle_rounds_ = 0; }

  Grid& grid;
  uint32_t index;
  Time now = 0;
  std::vector<Block> blocks;
  std::vector<Warp> warps;
  ClusterBarrier barrier;
  std::unordered_map<uint64_t, Mbarrier> mbarriers;  ///< By generic address.
  /// What fences have released, and how many they were.
  Gathering fenced;
  int64_t fences = 0;

 private:
  void add_block(int rank, int64_t shared_bytes);
  Warp* choose_warp();
  void land_first();
  void time_out_waits();

  Storage storage_;
  std::minstd_rand random_;
  std::multimap<int64_t, std::shared_ptr<Transfer>> in_flight_;  ///< By the time of their landing.
  int living_warps_ = 0;
  Agent agents_ = 0;
  int idle_rounds_ = 0;
};

}  // namespace cubind::emulator
