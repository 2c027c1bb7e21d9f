// The messages of faults.
#pragma once

#include "cubind/emulator/cluster.h"

namespace cubind::emulator {

using Fault = KernelFault::Kind;

/// Indented lines, each after a line break, with the instruction's text and its place in the source.
std::string source_of(const Program& program, size_t instruction);

/// As in "byte 16 of x, which has 12 bytes". It takes a generic address.
std::string describe_address(const Warp& warp, uint64_t address);

/// These throw KernelFault, for the instruction that the warp is running. `what` follows the name of the thread.
[[noreturn]] void fail(const Warp& warp, int lane, Fault kind, std::string_view what, std::string_view more = "");
[[noreturn]] void fail_at(const Warp& warp, int lane, Fault kind, int use, uint64_t address, int bytes,
                          std::string_view why);
[[noreturn]] void report_conflict(const Warp& warp, Fault kind, uint64_t address, const Trace& access,
                                  const Trace& old);
/// The same for an instruction that has run earlier.
[[noreturn]] void fail_earlier(const Warp& warp, int lane, uint32_t instruction, Fault kind, std::string_view what);

/// Says where each thread is.
[[noreturn]] void report_stuck(const Cluster& cluster, Fault kind, std::string_view why);

}  // namespace cubind::emulator
