// The three kinds of barrier: a block's numbered ones, the cluster's, and mbarriers.
#pragma once

#include "cubind/emulator/warp.h"

namespace cubind::emulator {

/// It counts whole warps, as the hardware does.
class NamedBarrier {
 public:
  /// For bar.red: gives the lanes their result, from the number of threads that voted true and false.
  using Finish = std::function<void(Warp&, Mask lanes, int ayes, int noes)>;

  /// `threads` is 0 for all that have not exited.
  void arrive(Warp& warp, Mask lanes, int threads, bool waits, Mask ayes = 0, const Finish* finish = nullptr);
  /// Ends the phase if it no longer waits for anyone, since lanes of this warp have arrived or exited.
  void settle(Warp& warp);

 private:
  struct Waiter {
    Warp* warp;
    Mask lanes;
    const Finish* finish;
  };

  std::array<Mask, 32> partly_arrived_{};  ///< By warp.
  int arrived_warps_ = 0;
  int threads_ = 0;
  int ayes_ = 0;
  int noes_ = 0;
  std::vector<Waiter> waiters_;
  Gathering released_;
};

class ClusterBarrier {
 public:
  void arrive(Warp& warp);
  void wait(Warp& warp);
  void settle(Cluster& cluster);

 private:
  bool has_arrivals_ = false;
  Gathering released_;
  Knowledge completed_;
};

/// Its state is kept here, and not in its eight bytes of shared memory.
class Mbarrier {
 public:
  /// The one at an address of shared memory. Throws unless it has been initialized.
  static Mbarrier& at(Warp& warp, int lane, Space space, uint64_t address);
  static void initialize(Warp& warp, int lane, Space space, uint64_t address, uint32_t arrivals);

  /// False if it does not expect that many. Those that drop out are not expected in later phases.
  [[nodiscard]] bool arrive(Cluster& cluster, int64_t count, bool drops_out = false);
  void expect_arrival() { ++pending_; }
  /// Bytes that are expected count up, and those that have landed count down.
  void add_bytes(Cluster& cluster, int64_t bytes);

  /// Counts the phases since it was initialized.
  [[nodiscard]] Time phase() const { return epoch - first_epoch_; }
  [[nodiscard]] std::string describe() const;

  Agent agent = 0;
  Time epoch = 0;  ///< The agent's time, which counts all phases at this address.
  Gathering released;
  Knowledge completed;
  std::vector<Warp*> waiters;

 private:
  void settle(Cluster& cluster);

  Time first_epoch_ = 0;
  int64_t expected_ = 0;
  int64_t pending_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace cubind::emulator
