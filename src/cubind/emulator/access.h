// Loads and stores, with every check.
#pragma once

#include "cubind/emulator/cluster.h"

namespace cubind::emulator {

/// The host memory behind an address that has been checked.
struct Place {
  std::byte* data = nullptr;
  uint64_t address = 0;    ///< Generic.
  Block* block = nullptr;  ///< For shared memory.
  LineLock* lock = nullptr;
  Trace* traces = nullptr;

  [[nodiscard]] std::unique_lock<LineLock> locked() const {
    return lock != nullptr ? std::unique_lock(*lock) : std::unique_lock<LineLock>();
  }
};

uint64_t to_generic(Space space, uint64_t address);
constexpr int64_t shared_offset_of(uint64_t address) { return static_cast<int64_t>(address & low_bits(kRankShift)); }

/// The accesses of one instruction. None crosses a multiple of 128 bytes. A fault throws KernelFault.
class Access {
 public:
  Access(Warp& warp, Space space, int use);
  /// Those of an asynchronous operation are its agent's. They are checked when it starts.
  Access(Warp& warp, Space space, int use, Agent agent, Time time);

  /// Checks only the address.
  [[nodiscard]] Place find(int lane, uint64_t address, int bytes, int alignment) const;
  /// Checks all, and leaves the data to the caller.
  [[nodiscard]] Place claim(int lane, uint64_t address, int bytes, int alignment) const;

  void load(int lane, uint64_t address, void* to, int bytes) const;
  void store(int lane, uint64_t address, const void* from, int bytes) const;
  /// Calls change(std::byte*), atomically.
  template <class Change>
  void update(int lane, uint64_t address, int bytes, const Change& change) const {
    const Place place = find(lane, address, bytes, bytes);
    const auto lock = place.locked();
    note(lane, place, bytes, false);
    change(place.data);
  }

  /// After strong reads by the active lanes. The last of them saw `value` at `address`.
  void acquire(uint64_t address, uint64_t value) const;

 private:
  void note(int lane, const Place& place, int bytes, bool changes_nothing) const;
  [[noreturn]] void refuse(int lane, KernelFault::Kind kind, uint64_t address, int bytes, std::string_view why) const;

  Warp& warp_;
  Space space_;
  int use_;
  std::optional<Agent> agent_;
  Time time_;
};

/// A fence by the active lanes, which every later strong read in its scope acquires.
void release_by_fence(Warp& warp, bool beyond_cluster);

}  // namespace cubind::emulator
