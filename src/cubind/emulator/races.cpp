#include "cubind/emulator/races.h"

#include "cubind/emulator/report.h"

namespace cubind::emulator {
namespace {

class RaceCheck {
 public:
  RaceCheck(Warp& warp, const Trace& access, bool is_shared, bool changes_nothing)
      : warp_(warp),
        known_(warp.order.of(access.thread % kWarpLanes)),
        is_shared_(is_shared),
        changes_nothing_(changes_nothing) {}

  void word(const Trace& access, uint64_t address, std::span<Trace> traces) {
    Trace* empty = nullptr;
    for (Trace& old : traces) {
      // Shared memory passes from cluster to cluster with its traces.
      if (is_shared_ && old.cluster != access.cluster) old.bytes = 0;
      if (old.bytes != 0) compare(access, address, old);
      if (old.bytes == 0) empty = &old;
    }
    (empty != nullptr ? *empty : most_dispensable(access, traces)) = access;
  }

 private:
  /// Writes, and one read of each warp, are the likeliest to show a race.
  static Trace& most_dispensable(const Trace& access, std::span<Trace> traces) {
    Trace* chosen = &traces[access.time % traces.size()];
    for (Trace& old : traces) {
      if ((old.use & kWrites) != 0) continue;
      const auto is_of_its_warp = [&](const Trace& other) {
        return &other != &old && (other.use & kWrites) == 0 && other.thread / kWarpLanes == old.thread / kWarpLanes;
      };
      if (is_of_its_warp(access) || std::ranges::any_of(traces, is_of_its_warp)) return old;
      if ((chosen->use & kWrites) != 0) chosen = &old;
    }
    return *chosen;
  }

  [[nodiscard]] bool is_before(const Trace& old, const Trace& access) const {
    if (old.cluster != access.cluster) {
      return known_.has_acquired && old.time < warp_.cluster.grid.released_until[old.cluster].load();
    }
    if (old.agent == access.thread || known_.done.covers(old.agent, old.time)) return true;
    return old.agent / kWarpLanes == warp_.index && warp_.order.has_met_since(old.time);
  }

  /// Empties the old trace if the access stands for it from now on.
  void compare(const Trace& access, uint64_t address, Trace& old) const {
    if ((old.bytes & access.bytes) == 0) return;
    const bool is_ordered = is_before(old, access);
    const bool writes = (access.use & kWrites) != 0;
    const bool wrote = (old.use & kWrites) != 0;
    const bool changes_proxy =
        (access.use & kAsyncProxy) != 0 && old.agent == old.thread && old.cluster == access.cluster;
    if ((writes || wrote) && (access.use & old.use & kStrong) == 0) {
      if (!is_ordered && !(wrote && changes_nothing_)) report_conflict(warp_, Fault::kRace, address, access, old);
      if (changes_proxy && !known_.fenced.covers(old.agent, old.time)) {
        report_conflict(warp_, Fault::kMissingProxyFence, address, access, old);
      }
    }
    const bool is_as_strict = (writes || (!wrote && !changes_proxy)) && (access.use & ~old.use & kStrong) == 0;
    const bool is_repeated = old.agent == access.agent && old.use == access.use && old.cluster == access.cluster;
    if ((is_ordered || is_repeated) && is_as_strict) old.bytes &= ~access.bytes;
  }

  Warp& warp_;
  const Knowledge& known_;
  bool is_shared_;
  bool changes_nothing_;
};

}  // namespace

void check_and_trace(Warp& warp, Trace access, uint64_t address, int bytes, Trace* traces, bool changes_nothing) {
  const bool is_shared = window_of(address) == kSharedWindow;
  const size_t count = is_shared ? kSharedTraces : kGlobalTraces;
  RaceCheck check(warp, access, is_shared, changes_nothing);
  for (const uint64_t end = address + bytes; address < end; traces += count) {
    const uint64_t skipped = address % kTracedWordBytes;
    const uint64_t covered = std::min(end - address, kTracedWordBytes - skipped);
    access.bytes = low_bits(covered) << skipped;
    check.word(access, address, {traces, count});
    address += covered;
  }
}

}  // namespace cubind::emulator
