// 32 threads. Each has its own address, and those at the lowest run together, so that they reconverge.
#pragma once

#include "cubind/emulator/ordering.h"
#include "cubind/emulator/program.h"

namespace cubind::emulator {

class Cluster;
struct Block;
struct Collective;
struct Transfer;

struct CallFrame {
  const Routine* routine = nullptr;
  uint32_t return_address = 0;
  int64_t start = 0;
  int64_t callers_end = 0;
  std::vector<uint64_t> result_addresses;
  std::vector<uint64_t> saved_rows;
};

struct Stack {
  std::vector<std::byte> memory;
  std::vector<CallFrame> calls;
};

/// A warp's copies that end with commit_group and wait_group.
struct CopyQueue {
  struct Entry {
    Mask lanes;
    Time time;
    std::shared_ptr<Transfer> transfer;
  };
  std::vector<Entry> copies;
  std::vector<Entry> commits;
};

/// A warp's wgmma instructions, which its warpgroup numbers from 1.
struct Products {
  struct Claim {
    Time product = 0;
    uint32_t address = 0;
    bool is_sum = false;
  };
  Time started = 0;
  Time finished = 0;
  std::vector<Time> commits;
  std::vector<Claim> claims;  ///< By row.
};

class Warp {
 public:
  Warp(Cluster& cluster, Block& block, int index, uint64_t* registers);

  uint64_t* operator[](Row row) { return registers_ + static_cast<size_t>(row) * kWarpLanes; }
  /// The lanes, active or not, in which it holds.
  Mask where(Predicate predicate);
  [[nodiscard]] Agent thread(int lane) const { return index * kWarpLanes + lane; }
  [[nodiscard]] Time now() const;

  [[nodiscard]] bool can_run() const { return (alive & ~blocked_) != 0; }
  /// Runs until the cluster's time is `end`, or all lanes are blocked. False if it stopped because it only spins.
  bool run(Time end);
  /// Where a lane that is not running will go on.
  [[nodiscard]] uint32_t address_of(int lane) const { return has_lane(together_, lane) ? address : addresses_[lane]; }

  /// These four take active lanes.
  void jump(Mask lanes, uint32_t target);
  void enter(Mask lanes, const Routine& routine);
  void block_lanes(Mask lanes);
  void exit(Mask lanes);
  /// Blocked lanes go on after their instruction, or run it again.
  void resume(Mask lanes);
  void retry(Mask lanes);
  /// A loop that sees the same values twice is taken to wait for another thread.
  void note_poll(uint64_t seen) { polled_ = (polled_ * 31 + seen) | 1; }

  Cluster& cluster;
  Block& block;
  int index;  ///< In the cluster.
  uint32_t address = 0;
  Mask alive;
  Mask active = 0;
  Mask carries = 0;
  WarpOrder order;
  PerLane<Stack> stacks;

  std::vector<std::pair<Mask, const Collective*>> at_collectives;
  Mask at_mbarrier = 0;
  Mask timed_out = 0;
  uint64_t awaited_mbarrier = 0;
  Mask in_cluster_barrier = 0;  ///< They have arrived, and the phase has not ended.
  Mask at_cluster_barrier = 0;
  /// The lanes that have acquired what the cluster's fences had released at that count.
  Mask has_seen_fences = 0;
  int64_t seen_fences = 0;

  CopyQueue copies;
  CopyQueue bulk_stores;
  Products products;

 private:
  bool choose_lanes();
  void set_aside(Mask lanes, uint32_t at);
  bool gather_whole_warp();
  bool is_spinning();

  uint64_t* registers_;
  Mask together_;  ///< At `address`.
  Mask blocked_ = 0;
  Mask at_aligned_ = 0;
  Mask giving_way_ = 0;
  PerLane<uint32_t> addresses_{};
  uint32_t next_address_ = 0;
  uint32_t regroup_at_ = UINT32_MAX;  ///< The lowest address of the other lanes that can run, or 0 after a change.
  uint64_t polled_ = 0;
  uint64_t polled_before_ = 0;
  int polling_turns_ = 0;
};

/// Throws if the instruction touches a register that a wgmma in flight uses.
void check_claims(Warp& warp, const Instruction& instruction);

}  // namespace cubind::emulator
