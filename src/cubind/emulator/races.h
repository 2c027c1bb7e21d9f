// Each word of memory has traces of a few of its latest accesses, against which the next one is checked. Having only a
// few can miss a race, but cannot invent one.
#pragma once

#include <span>

#include "cubind/emulator/ordering.h"

namespace cubind::emulator {

class Warp;

/// What an access does, as a sum of these.
enum Use : uint8_t {
  kReads = 1,
  kWrites = 2,
  kStrong = 4,      ///< Atomic, volatile, relaxed or stronger. Two such accesses do not race.
  kAsyncProxy = 8,  ///< By TMA or wgmma.
};

struct Trace {
  Time time;
  uint32_t cluster;
  uint32_t instruction : 24;
  uint32_t bytes : 4;  ///< A bit for each. None if the trace is empty.
  uint32_t use : 4;
  uint16_t agent;
  uint16_t thread;  ///< The one that ran the instruction.
};

inline constexpr int kTracedWordBytes = 4;
inline constexpr int kSharedTraces = 4;
inline constexpr int kGlobalTraces = 2;

/// Checks one lane's access against the traces of the words that it covers, the first of which are `traces`, and leaves
/// its own there. Writing what is there already does not race with another write.
void check_and_trace(Warp& warp, Trace access, uint64_t address, int bytes, Trace* traces, bool changes_nothing);

}  // namespace cubind::emulator
