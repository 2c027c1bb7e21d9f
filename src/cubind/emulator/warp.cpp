#include "cubind/emulator/warp.h"

#include "cubind/emulator/report.h"

namespace cubind::emulator {

Warp::Warp(Cluster& cluster, Block& block, int index, uint64_t* registers)
    : cluster(cluster),
      block(block),
      index(index),
      alive(low_bits(std::min(cluster.grid.block_threads - (index - block.first_warp) * kWarpLanes, kWarpLanes))),
      order(thread(0), cluster.grid.options.check_races),
      registers_(registers),
      together_(alive) {
  const Program& program = cluster.grid.program;
  for (const Preset& preset : program.presets) {
    uint64_t* row = (*this)[preset.row];
    std::fill_n(row, kWarpLanes, preset.value);
    for (int lane = 0; preset.special != nullptr && lane < kWarpLanes; ++lane) row[lane] += preset.special(*this, lane);
  }
  const Routine& kernel = program.routines[program.kernel];
  address = kernel.entry;
  if (kernel.frame_bytes > 0) enter(alive, kernel);
}

Time Warp::now() const { return cluster.now; }

Mask Warp::where(Predicate predicate) {
  const uint64_t* row = (*this)[predicate.row];
  Mask lanes = 0;
  for (int lane = kWarpLanes - 1; lane >= 0; --lane) lanes = lanes << 1 | (row[lane] & 1);
  return predicate.is_negated ? ~lanes : lanes;
}

bool Warp::run(Time end) {
  const Instruction* code = cluster.grid.program.code.data();
  while (cluster.now < end) {
    if (address >= regroup_at_ && !choose_lanes()) return true;
    const Instruction& instruction = code[address];
    ++cluster.now;
    next_address_ = address + 1;
    active = instruction.guard ? together_ & where(*instruction.guard) : together_;
    if (active != 0 && instruction.is_aligned && together_ != alive) {
      if (!gather_whole_warp()) continue;
      active = instruction.guard ? together_ & where(*instruction.guard) : together_;
    }
    if (active != 0) {
      if (products.finished != products.started) check_claims(*this, instruction);
      instruction.run(*this);
    }
    const bool has_looped = next_address_ <= address;
    address = next_address_;
    if (has_looped && is_spinning()) {
      giving_way_ |= together_;
      regroup_at_ = 0;
      return false;
    }
  }
  return true;
}

bool Warp::is_spinning() {
  constexpr int kLongestTurn = 256;
  if (polled_ == 0) return false;
  const uint64_t seen = std::exchange(polled_, 0);
  return std::exchange(polled_before_, seen) == seen || ++polling_turns_ % kLongestTurn == 0;
}

bool Warp::choose_lanes() {
  set_aside(together_, address);
  const Mask ready = alive & ~blocked_;
  if ((ready & ~giving_way_) == 0) giving_way_ = 0;
  if (ready == 0) return false;
  address = regroup_at_ = UINT32_MAX;
  for (const int lane : Lanes(ready & ~giving_way_)) address = std::min(address, addresses_[lane]);
  for (const int lane : Lanes(ready)) {
    if (addresses_[lane] == address) together_ |= only_lane(lane);
    if (addresses_[lane] > address) regroup_at_ = std::min(regroup_at_, addresses_[lane]);
  }
  giving_way_ &= ~together_;
  return true;
}

void Warp::set_aside(Mask lanes, uint32_t at) {
  for (const int lane : Lanes(lanes)) addresses_[lane] = at;
  together_ &= ~lanes;
  regroup_at_ = 0;
}

bool Warp::gather_whole_warp() {
  Mask here = together_;
  for (const int lane : Lanes(at_aligned_)) here |= addresses_[lane] == address ? only_lane(lane) : 0;
  if (here != alive) {
    at_aligned_ |= together_;
    block_lanes(together_);
    return false;
  }
  together_ = alive;
  blocked_ = at_aligned_ = giving_way_ = 0;
  return true;
}

void Warp::jump(Mask lanes, uint32_t target) {
  if (lanes == together_) {
    next_address_ = target;
  } else {
    set_aside(lanes, target);
  }
}

void Warp::enter(Mask lanes, const Routine& routine) {
  for (const int lane : Lanes(lanes)) {
    std::vector<std::byte>& memory = stacks[lane].memory;
    const int64_t start = align_up(std::max<int64_t>(std::ssize(memory), kFirstLocalOffset), routine.frame_alignment);
    if (start + routine.frame_bytes > kMaxLocalBytes) {
      fail(*this, lane, Fault::kOutOfBounds, concat("needs more than ", kMaxLocalBytes, " bytes of stack"));
    }
    memory.resize(start + routine.frame_bytes);
    for (const auto& [row, offset] : routine.frame_addresses) (*this)[row][lane] = start + offset;
  }
}

void Warp::block_lanes(Mask lanes) {
  if (lanes == 0) return;
  set_aside(lanes, address);
  blocked_ |= lanes;
}

void Warp::resume(Mask lanes) {
  for (const int lane : Lanes(lanes)) ++addresses_[lane];
  retry(lanes);
}

void Warp::retry(Mask lanes) {
  blocked_ &= ~lanes;
  regroup_at_ = 0;
}

void Warp::exit(Mask lanes) {
  set_aside(lanes, address);
  alive &= ~lanes;
  // These may have been waiting only for the lanes that are gone.
  retry(std::exchange(at_aligned_, 0));
  for (const auto& [waiting, collective] : std::exchange(at_collectives, {})) retry(waiting);
  cluster.note_exit(*this);
}

}  // namespace cubind::emulator
