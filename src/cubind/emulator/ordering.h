// Which accesses happen before which, by vector clocks.
//
// An agent is whatever accesses memory in an order of its own: a thread, a warp's cp.async or bulk stores, a
// warpgroup's wgmma, or the copies that one mbarrier counts. Threads come first, 32 for each warp of the cluster.
#pragma once

#include <memory>
#include <vector>

#include "cubind/emulator/lanes.h"

namespace cubind::emulator {

using Agent = int;
/// For a thread, the instructions that its cluster has run. Other agents may count something else.
using Time = int32_t;

class Clock {
 public:
  [[nodiscard]] bool covers(Agent agent, Time time) const { return agent < std::ssize(ends_) && time < ends_[agent]; }
  /// Makes it cover the agent's times before `end`.
  void raise(Agent agent, Time end);
  void join(const Clock& other);

 private:
  std::vector<Time> ends_;
};

/// What is known to be in the past.
struct Knowledge {
  Clock done;
  Clock fenced;  ///< A proxy fence lies between those accesses and now.
  /// Whether it has heard from other clusters, by an atomic or a volatile load.
  bool has_acquired = false;

  void join(const Knowledge& other);
};

/// What threads have released to a barrier.
class Gathering {
 public:
  void add(const std::shared_ptr<Knowledge>& knowledge);
  Knowledge& sum() { return sum_; }

 private:
  Knowledge sum_;
  std::shared_ptr<Knowledge> latest_;  ///< After a barrier many warps have the same, and adding it once is enough.
};

/// What each lane of a warp knows. Lanes that know the same share it. If it is not enabled, nothing has an effect.
class WarpOrder {
 public:
  WarpOrder(Agent first_thread, bool is_enabled);

  [[nodiscard]] const Knowledge& of(int lane) const;
  /// Whether the warp has come together since one of its lanes made this access.
  [[nodiscard]] bool has_met_since(Time time) const { return time < met_; }

  void release(Mask lanes, Gathering& to, Time now);
  void acquire(Mask lanes, const Knowledge& from);
  /// The same where `from` has all that these lanes know.
  void adopt(Mask lanes, const std::shared_ptr<Knowledge>& from);
  void learn(Mask lanes, Agent agent, Time end);
  void hear_from_grid(Mask lanes);
  void fence_proxy(Mask lanes, Time now);
  /// Orders the accesses of these lanes before `end` among them.
  void meet(Mask lanes, Mask alive, Time end);

 private:
  struct View {
    Mask lanes;
    std::shared_ptr<Knowledge> knowledge;
  };

  template <class Change>
  void edit(Mask lanes, const Change& change);
  void add_own_accesses(Mask lanes, Clock& clock, Time now) const;

  Agent first_thread_;
  bool is_enabled_;
  std::vector<View> views_;
  Time met_ = 0;
};

}  // namespace cubind::emulator
