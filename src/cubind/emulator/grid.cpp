#include "cubind/emulator/grid.h"

#include <cstring>
#include <deque>
#include <thread>

#include "cubind/base/pages.h"
#include "cubind/base/parallel.h"
#include "cubind/emulator/cluster.h"

namespace cubind::emulator {
namespace {

constexpr int64_t kMaxClusters = int64_t{1} << 26;
/// Traces take eight times the memory that they describe.
constexpr int64_t kMaxTracedBytes = int64_t{64} << 20;
constexpr size_t kMaxPrintedBytes = size_t{8} << 20;

Coordinates clusters_of(const Program& program, const LaunchSizes& sizes) {
  Coordinates clusters{};
  for (size_t axis = 0; axis < clusters.size(); ++axis) clusters[axis] = sizes.grid[axis] / sizes.cluster[axis];
  if (volume_of(clusters) > kMaxClusters) {
    throw Unsupported(program.name, " has ", volume_of(sizes.grid), " thread blocks, and the emulator takes up to ",
                      kMaxClusters, "; use smaller arrays");
  }
  return clusters;
}

/// Hands clusters to host threads. One that spins is put aside, since it may wait for one that has not started.
class ClusterQueue {
 public:
  ClusterQueue(Grid& grid, int64_t capacity) : grid_(grid), capacity_(capacity) {}

  void serve() {
    Storage storage;
    try {
      for (auto cluster = next(nullptr, storage); cluster;) {
        const Time before = cluster->now;
        const Cluster::State state = cluster->run();
        spent_spinning_ += cluster->now - before;
        if (state != Cluster::State::kSpinning) spent_spinning_ = 0;
        if (state == Cluster::State::kSpinning && spent_spinning_ > grid_.options.max_instructions) {
          cluster->report_endless();
        }
        if (has_failed_) return;
        if (state != Cluster::State::kWorking) cluster = next(std::move(cluster), storage);
      }
    } catch (...) {
      has_failed_ = true;
      throw;
    }
  }

 private:
  std::unique_ptr<Cluster> next(std::unique_ptr<Cluster> last, Storage& storage) {
    const bool has_ended = last && last->has_ended();
    if (has_ended) storage = std::exchange(last, nullptr)->take_storage();
    std::unique_lock lock(mutex_);
    if (has_ended) --resident_;
    const bool prefers_new = waiting_.empty() || (last && ++turns_ % 2 == 0);
    if (last) waiting_.push_back(std::move(last));
    if (prefers_new && resident_ < capacity_ && started_ < volume_of(grid_.clusters)) {
      ++resident_;
      const auto index = static_cast<uint32_t>(started_++);
      lock.unlock();
      return std::make_unique<Cluster>(grid_, index, std::exchange(storage, {}));
    }
    if (waiting_.empty()) return nullptr;
    auto oldest = std::move(waiting_.front());
    waiting_.pop_front();
    return oldest;
  }

  Grid& grid_;
  int64_t capacity_;
  std::mutex mutex_;
  int64_t started_ = 0;
  int64_t resident_ = 0;
  int64_t turns_ = 0;
  std::deque<std::unique_ptr<Cluster>> waiting_;
  std::atomic<int64_t> spent_spinning_ = 0;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace

void LineLock::lock() {
  while (is_held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
}

Grid::Grid(const Program& program, const LaunchSizes& sizes, void** args, std::span<const Region> buffers,
           const DeviceInfo& gpu, const Options& options)
    : program(program),
      sizes(sizes),
      gpu(gpu),
      options(options),
      clusters(clusters_of(program, sizes)),
      block_threads(static_cast<int>(volume_of(sizes.block))),
      block_warps((block_threads + kWarpLanes - 1) / kWarpLanes),
      cluster_blocks(static_cast<int>(volume_of(sizes.cluster))),
      released_until(volume_of(clusters)),
      locks_(1024) {
  for (const Extent& argument : program.arguments) {
    argument_bytes_.resize(argument.offset + argument.bytes);
    std::copy_n(static_cast<const std::byte*>(*args++), argument.bytes, argument_bytes_.begin() + argument.offset);
  }
  argument_bytes_.resize(align_up(std::ssize(argument_bytes_), 16));
  arguments_ = {"the kernel's arguments", argument_bytes_.data(), std::ssize(argument_bytes_)};
  grid_barrier_ = {"the grid's barrier", reinterpret_cast<std::byte*>(&grid_barrier_words_),
                   sizeof(grid_barrier_words_), true};
  buffers_.push_back(traced(arguments_));
  buffers_.push_back(traced(grid_barrier_));
  for (const Region& buffer : buffers) buffers_.push_back(traced(buffer));
  for (const Region& variable : program.module->regions) variables_.push_back(traced(variable));
}

TracedRegion Grid::traced(const Region& region) const {
  if (!region.is_writable || !options.check_races) return {&region};
  const int64_t bytes = std::min(region.bytes, kMaxTracedBytes);
  const int64_t count = (bytes + kTracedWordBytes - 1) / kTracedWordBytes * kGlobalTraces;
  TracedRegion traced{&region, zeroed<Trace>(count), bytes};
  prefer_huge_pages(traced.traces.get(), count * static_cast<int64_t>(sizeof(Trace)));
  return traced;
}

void Grid::run(int64_t resident_clusters) {
  const std::scoped_lock lock(program.module->in_use);
  ClusterQueue queue(*this, resident_clusters);
  parallel_for(std::min<int64_t>(worker_count(), volume_of(clusters)), [&](int64_t /*worker*/) { queue.serve(); });
}

Coordinates Grid::block_at(uint32_t cluster, int rank) const {
  Coordinates place = coordinates_of(cluster, clusters);
  const Coordinates within = coordinates_of(rank, sizes.cluster);
  for (size_t axis = 0; axis < place.size(); ++axis) place[axis] = place[axis] * sizes.cluster[axis] + within[axis];
  return place;
}

void Grid::print(std::string_view text) {
  const std::scoped_lock lock(printing_);
  if (printed_.size() >= kMaxPrintedBytes) return;
  printed_ += text;
  if (printed_.size() >= kMaxPrintedBytes) printed_ += concat("\n", program.name, " prints more, which is left out\n");
}

}  // namespace cubind::emulator
