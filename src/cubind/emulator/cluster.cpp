#include "cubind/emulator/cluster.h"

#include "cubind/emulator/report.h"

namespace cubind::emulator {
namespace {

constexpr Time kSliceInstructions = 1 << 16;
constexpr Time kLongestTurn = 256;
constexpr Time kLongestFlight = 1 << 14;
/// So many waits for mbarriers may time out in a row, with nothing else happening.
constexpr int kMaxIdleRounds = 1000;

uint32_t seed_of(uint64_t seed, uint32_t cluster) {
  const uint64_t mixed = (seed * 0x9E3779B97F4A7C15 + cluster + 1) * 0xBF58476D1CE4E5B9;
  return static_cast<uint32_t>(mixed >> 32);
}

}  // namespace

Cluster::Cluster(Grid& grid, uint32_t index, Storage storage)
    : grid(grid), index(index), storage_(std::move(storage)), random_(seed_of(grid.options.seed, index)) {
  living_warps_ = grid.cluster_blocks * grid.block_warps;
  agents_ = living_warps_ * (kWarpLanes + static_cast<int>(Helper::kCount));
  const size_t warp_registers = size_t{grid.program.rows} * kWarpLanes;
  const int64_t shared_bytes = align_up(grid.program.dynamic_shared_offset + grid.sizes.smem_bytes, 16);
  if (!storage_.registers) {
    storage_.registers = zeroed<uint64_t>(living_warps_ * warp_registers);
    storage_.traces = zeroed<Trace>(grid.cluster_blocks * shared_bytes / kTracedWordBytes * kSharedTraces);
  }
  blocks.reserve(grid.cluster_blocks);
  warps.reserve(living_warps_);
  for (int rank = 0; rank < grid.cluster_blocks; ++rank) add_block(rank, shared_bytes);
  for (int warp = 0; warp < living_warps_; ++warp) {
    warps.emplace_back(*this, blocks[warp / grid.block_warps], warp, &storage_.registers[warp * warp_registers]);
  }
}

void Cluster::add_block(int rank, int64_t shared_bytes) {
  // What nobody has written is NaN in every floating-point type.
  Block& block = blocks.emplace_back(Block{.rank = rank,
                                           .place = grid.block_at(index, rank),
                                           .first_warp = rank * grid.block_warps,
                                           .living_warps = grid.block_warps,
                                           .memory = std::vector(shared_bytes, std::byte{0xFF}),
                                           .states = std::vector(shared_bytes, ByteState::kAbsent)});
  if (grid.options.check_races) block.traces = &storage_.traces[rank * shared_bytes / kTracedWordBytes * kSharedTraces];
  const auto allot = [&](Extent extent) {
    std::fill_n(block.states.begin() + extent.offset, extent.bytes, ByteState::kUnwritten);
  };
  for (const SharedVariable& variable : grid.program.shared) allot(variable.extent);
  allot({grid.program.dynamic_shared_offset, grid.sizes.smem_bytes});
  if (std::ranges::count(grid.program.presets, &group_scratch, &Preset::special) == 0) return;
  std::fill_n(block.states.begin() + kGroupScratch.offset, kGroupScratch.bytes, ByteState::kWritten);
  std::fill_n(block.memory.begin() + kGroupScratch.offset, kGroupScratch.bytes, std::byte{0});
}

Agent Cluster::helper(Helper kind, int warp) const {
  return static_cast<int>(warps.size()) * (kWarpLanes + static_cast<int>(kind)) + warp;
}

Agent Cluster::new_agent() {
  if (agents_ > UINT16_MAX) throw Unsupported(grid.program.name, " has more mbarriers than the emulator can follow");
  return agents_++;
}

Cluster::State Cluster::run() {
  const Time slice_end = now + kSliceInstructions;
  int64_t spins = 0;
  while (living_warps_ > 0) {
    if (now > grid.options.max_instructions) report_endless();
    if (now >= slice_end) return State::kWorking;
    while (!in_flight_.empty() && in_flight_.begin()->first <= now) land_first();
    if (Warp* warp = choose_warp()) {
      if (warp->run(now + 1 + static_cast<Time>(random_() % kLongestTurn))) continue;
      if (++spins < 4 * std::ssize(warps)) continue;
      time_out_waits();
      return State::kSpinning;
    }
    if (!in_flight_.empty()) {
      land_first();
      continue;
    }
    const auto waits_for_mbarrier = [](const Warp& warp) { return warp.at_mbarrier != 0; };
    if (++idle_rounds_ > kMaxIdleRounds || std::ranges::none_of(warps, waits_for_mbarrier)) {
      report_stuck(*this, Fault::kDeadlock, "no thread can go on");
    }
    time_out_waits();
  }
  while (!in_flight_.empty()) land_first();
  return State::kEnded;
}

Warp* Cluster::choose_warp() {
  const size_t start = random_() % warps.size();
  for (size_t step = 0; step < warps.size(); ++step) {
    Warp& warp = warps[(start + step) % warps.size()];
    if (warp.can_run()) return &warp;
  }
  return nullptr;
}

/// A thread that has only tested a barrier may have something else to do.
void Cluster::time_out_waits() {
  for (Warp& warp : warps) {
    warp.timed_out |= warp.at_mbarrier;
    warp.retry(std::exchange(warp.at_mbarrier, 0));
  }
}

std::shared_ptr<Transfer> Cluster::start(std::function<void()> effect) {
  auto transfer = std::make_shared<Transfer>(Transfer{std::move(effect)});
  if (random_() % 3 == 0) {
    transfer->land();
  } else {
    in_flight_.emplace(int64_t{now} + static_cast<Time>(random_() % kLongestFlight), transfer);
  }
  return transfer;
}

void Cluster::land_first() { in_flight_.extract(in_flight_.begin()).mapped()->land(); }

void Cluster::note_exit(Warp& warp) {
  note_progress();
  if (warp.alive == 0) {
    --living_warps_;
    --warp.block.living_warps;
  }
  for (auto& [number, named] : warp.block.barriers) named.settle(warp);
  barrier.settle(*this);
}

void Cluster::report_endless() const {
  report_stuck(*this, Fault::kNeverEnds,
               concat("it was stopped after ", grid.options.max_instructions,
                      " instructions; if it is only long, raise max_instructions"));
}

}  // namespace cubind::emulator
