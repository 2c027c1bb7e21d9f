#include "cubind/emulator/barriers.h"

#include "cubind/emulator/access.h"
#include "cubind/emulator/report.h"

namespace cubind::emulator {

constexpr int kMbarrierBytes = 8;

void NamedBarrier::arrive(Warp& warp, Mask lanes, int threads, bool waits, Mask ayes, const Finish* finish) {
  if (arrived_warps_ > 0 && threads != threads_ && threads != 0 && threads_ != 0) {
    fail(warp, first_lane(lanes), Fault::kMisuse,
         concat("expects ", threads, " threads at a barrier where others expect ", threads_));
  }
  threads_ = threads;
  ayes_ += std::popcount(lanes & ayes);
  noes_ += std::popcount(lanes & ~ayes);
  partly_arrived_.at(warp.index - warp.block.first_warp) |= lanes;
  warp.order.release(lanes, released_, warp.now());
  if (waits) {
    warp.block_lanes(lanes);
    waiters_.push_back({&warp, lanes, finish});
  }
  settle(warp);
}

void NamedBarrier::settle(Warp& warp) {
  Mask& arrived = partly_arrived_.at(warp.index - warp.block.first_warp);
  if (arrived != 0 && (warp.alive & ~arrived) == 0) {
    arrived = 0;
    ++arrived_warps_;
  }
  const Block& block = warp.block;
  if (arrived_warps_ == 0 || arrived_warps_ < (threads_ == 0 ? block.living_warps : threads_ / kWarpLanes)) return;

  Cluster& cluster = warp.cluster;
  const auto known = std::make_shared<Knowledge>(std::move(std::exchange(released_, {}).sum()));
  for (const Warp& each : cluster.warps_of(block)) {
    // Exiting counts as arriving, except that a barrier with a count does not wait for a whole warp to do so.
    if (threads_ != 0 && each.alive == 0) continue;
    for (const int lane : Lanes(~each.alive)) known->done.raise(each.thread(lane), cluster.now);
  }
  for (const Waiter& waiter : waiters_) {
    if (waiter.finish != nullptr) (*waiter.finish)(*waiter.warp, waiter.lanes, ayes_, noes_);
    waiter.warp->order.adopt(waiter.lanes, known);
    waiter.warp->resume(waiter.lanes);
  }
  waiters_.clear();
  arrived_warps_ = ayes_ = noes_ = 0;
  cluster.note_progress();
}

void ClusterBarrier::arrive(Warp& warp) {
  if (const Mask again = warp.in_cluster_barrier & warp.active; again != 0) {
    fail(warp, first_lane(again), Fault::kMisuse, "arrives twice in one phase of the cluster's barrier");
  }
  has_arrivals_ = true;
  warp.in_cluster_barrier |= warp.active;
  warp.order.release(warp.active, released_, warp.now());
  settle(warp.cluster);
}

void ClusterBarrier::wait(Warp& warp) {
  const Mask early = warp.active & warp.in_cluster_barrier;
  warp.at_cluster_barrier |= early;
  warp.block_lanes(early);
  warp.order.acquire(warp.active & ~early, completed_);
}

void ClusterBarrier::settle(Cluster& cluster) {
  const auto is_in = [](const Warp& warp) { return (warp.alive & ~warp.in_cluster_barrier) == 0; };
  if (!has_arrivals_ || !std::ranges::all_of(cluster.warps, is_in)) return;
  has_arrivals_ = false;
  completed_ = released_.sum();
  for (Warp& warp : cluster.warps) {
    warp.in_cluster_barrier = 0;
    warp.retry(std::exchange(warp.at_cluster_barrier, 0));
  }
  cluster.note_progress();
}

Mbarrier& Mbarrier::at(Warp& warp, int lane, Space space, uint64_t address) {
  // To the checker this is a read, which must follow the initialization.
  const Place place = Access(warp, space, kStrong).claim(lane, address, kMbarrierBytes, kMbarrierBytes);
  const auto found = warp.cluster.mbarriers.find(place.address);
  if (found == warp.cluster.mbarriers.end()) {
    fail(warp, lane, Fault::kMisuse,
         concat("uses an mbarrier at ", describe_address(warp, place.address), ", which nothing has initialized yet"));
  }
  return found->second;
}

void Mbarrier::initialize(Warp& warp, int lane, Space space, uint64_t address, uint32_t arrivals) {
  if (arrivals == 0 || arrivals >= 1 << 20) {
    fail(warp, lane, Fault::kMisuse, concat("initializes an mbarrier for ", arrivals, " arrivals"));
  }
  const uint64_t image = arrivals;
  Access(warp, space, kWrites).store(lane, address, &image, kMbarrierBytes);
  address = to_generic(space, address);
  if (window_of(address) != kSharedWindow) fail(warp, lane, Fault::kMisuse, "puts an mbarrier outside shared memory");
  const auto [found, is_new] = warp.cluster.mbarriers.try_emplace(address);
  Mbarrier& barrier = found->second;
  if (is_new) barrier.agent = warp.cluster.new_agent();
  barrier.first_epoch_ = barrier.epoch;
  barrier.expected_ = barrier.pending_ = arrivals;
  barrier.bytes_ = 0;
}

bool Mbarrier::arrive(Cluster& cluster, int64_t count, bool drops_out) {
  if (count < 1 || count > pending_) return false;
  pending_ -= count;
  if (drops_out) expected_ -= count;
  settle(cluster);
  return true;
}

void Mbarrier::add_bytes(Cluster& cluster, int64_t bytes) {
  bytes_ += bytes;
  settle(cluster);
}

void Mbarrier::settle(Cluster& cluster) {
  cluster.note_progress();
  if (pending_ != 0 || bytes_ != 0) return;
  pending_ = expected_;
  released.sum().done.raise(agent, ++epoch);
  completed = released.sum();
  for (Warp* warp : std::exchange(waiters, {})) warp->retry(std::exchange(warp->at_mbarrier, 0));
}

std::string Mbarrier::describe() const {
  return concat("in phase ", phase(), " it lacks ", pending_, " of ", expected_, " arrivals and ", bytes_, " bytes");
}

}  // namespace cubind::emulator
