// Tests that need a process of their own.
#pragma once

#include <functional>

namespace cubind {

/// Runs the current test again in a process that has opened neither the driver nor NVRTC, and whose NVRTC is the
/// stand-in's. True in that process; false here, once it has passed or failed.
bool is_new_process();

/// Runs the body in a forked child, and gives the status of waitpid. That is 0 unless the child has failed an
/// expectation, thrown, exited with another status or hung. If the body allocates, other threads must be at rest: GCC
/// 12's sanitizers do not lock their allocators for a fork, and the child would wait for ever.
int in_fork(const std::function<void()>& body);

}  // namespace cubind
