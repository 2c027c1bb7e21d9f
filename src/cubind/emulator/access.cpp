#include "cubind/emulator/access.h"

#include <cstring>

#include "cubind/emulator/report.h"

namespace cubind::emulator {

uint64_t to_generic(Space space, uint64_t address) {
  // The address of a function's parameter is in local memory, and that of a kernel's is generic.
  if (space == Space::kLocal || (space == Space::kParam && window_of(address) == 0)) {
    return base_of(kLocalWindow) + static_cast<uint32_t>(address);
  }
  return space == Space::kShared ? base_of(kSharedWindow) + static_cast<uint32_t>(address) : address;
}

Access::Access(Warp& warp, Space space, int use) : warp_(warp), space_(space), use_(use), time_(warp.cluster.now) {
  if ((use & kWrites) != 0) warp.cluster.note_progress();
}

Access::Access(Warp& warp, Space space, int use, Agent agent, Time time) : Access(warp, space, use) {
  agent_ = agent;
  time_ = time;
}

void Access::refuse(int lane, Fault kind, uint64_t address, int bytes, std::string_view why) const {
  fail_at(warp_, lane, kind, use_, address, bytes, why);
}

Place Access::find(int lane, uint64_t address, int bytes, int alignment) const {
  address = to_generic(space_, address);
  const uint64_t window = window_of(address);
  const uint64_t offset = address - base_of(window);
  const auto lies_within = [&](uint64_t start, size_t size) { return start < size && start + bytes <= size; };
  Place place{.address = address};
  if (window == kSharedWindow && space_ != Space::kGlobal) {
    std::vector<Block>& blocks = warp_.cluster.blocks;
    if (offset >> kRankShift >= blocks.size()) refuse(lane, Fault::kOutOfBounds, address, bytes, "");
    Block& block = blocks[offset >> kRankShift];
    const int64_t at = shared_offset_of(address);
    if (!lies_within(at, block.states.size()) || block.states[at] == ByteState::kAbsent ||
        block.states[at + bytes - 1] == ByteState::kAbsent) {
      refuse(lane, Fault::kOutOfBounds, address, bytes, "");
    }
    if (block.living_warps == 0) refuse(lane, Fault::kOutOfBounds, address, bytes, ", but that block has exited");
    place.data = &block.memory[at];
    place.block = &block;
    if (block.traces != nullptr) place.traces = block.traces + at / kTracedWordBytes * kSharedTraces;
  } else if (window == kLocalWindow && space_ != Space::kGlobal) {
    std::vector<std::byte>& memory = warp_.stacks[lane].memory;
    if (offset < kFirstLocalOffset || !lies_within(offset, memory.size())) {
      refuse(lane, Fault::kOutOfBounds, address, bytes, "");
    }
    place.data = &memory[offset];
  } else {
    Grid& grid = warp_.cluster.grid;
    const TracedRegion* found = grid.region_at(address);
    if (found == nullptr || !lies_within(offset, found->region->bytes)) {
      refuse(lane, Fault::kOutOfBounds, address, bytes, "");
    }
    const Region& region = *found->region;
    if (!region.is_writable && (use_ & kWrites) != 0) refuse(lane, Fault::kWritesInput, address, bytes, "");
    place.data = region.data + offset;
    if (region.is_writable) place.lock = &grid.lock_of(address);
    if (lies_within(offset, found->traced_bytes))
      place.traces = &found->traces[offset / kTracedWordBytes * kGlobalTraces];
  }
  if ((address & (alignment - 1)) != 0) {
    refuse(lane, Fault::kMisaligned, address, bytes, concat(", but the address must be a multiple of ", alignment));
  }
  return place;
}

void Access::note(int lane, const Place& place, int bytes, bool changes_nothing) const {
  if (place.traces == nullptr) return;
  if (place.block != nullptr) {
    const std::span states(&place.block->states[shared_offset_of(place.address)], bytes);
    // A vector or a struct may have padding, so one written byte is enough.
    if ((use_ & kReads) != 0 && std::ranges::find(states, ByteState::kWritten) == states.end()) {
      refuse(lane, Fault::kUnwrittenRead, place.address, bytes, ", which nothing has written yet");
    }
    if ((use_ & kWrites) != 0) std::ranges::fill(states, ByteState::kWritten);
  }
  const Trace access{.time = time_,
                     .cluster = warp_.cluster.index,
                     .instruction = warp_.address,
                     .use = static_cast<uint32_t>(use_),
                     .agent = static_cast<uint16_t>(agent_.value_or(warp_.thread(lane))),
                     .thread = static_cast<uint16_t>(warp_.thread(lane))};
  check_and_trace(warp_, access, place.address, bytes, place.traces, changes_nothing);
}

Place Access::claim(int lane, uint64_t address, int bytes, int alignment) const {
  const Place place = find(lane, address, bytes, alignment);
  const auto lock = place.locked();
  note(lane, place, bytes, false);
  return place;
}

void Access::load(int lane, uint64_t address, void* to, int bytes) const {
  update(lane, address, bytes, [&](const std::byte* data) { std::memcpy(to, data, bytes); });
}

void Access::store(int lane, uint64_t address, const void* from, int bytes) const {
  const Place place = find(lane, address, bytes, bytes);
  const auto lock = place.locked();
  note(lane, place, bytes, place.traces != nullptr && std::memcmp(place.data, from, bytes) == 0);
  std::memcpy(place.data, from, bytes);
}

void Access::acquire(uint64_t address, uint64_t value) const {
  warp_.note_poll((address * 31 + value) * 2);
  Cluster& cluster = warp_.cluster;
  if (window_of(to_generic(space_, address)) >= kArgumentWindow) warp_.order.hear_from_grid(warp_.active);
  if (cluster.fences == 0) return;
  if (std::exchange(warp_.seen_fences, cluster.fences) != cluster.fences) warp_.has_seen_fences = 0;
  warp_.order.acquire(warp_.active & ~warp_.has_seen_fences, cluster.fenced.sum());
  warp_.has_seen_fences |= warp_.active;
}

void release_by_fence(Warp& warp, bool beyond_cluster) {
  Cluster& cluster = warp.cluster;
  warp.order.release(warp.active, cluster.fenced, cluster.now);
  ++cluster.fences;
  if (beyond_cluster) cluster.grid.released_until[cluster.index] = cluster.now;
}

}  // namespace cubind::emulator
