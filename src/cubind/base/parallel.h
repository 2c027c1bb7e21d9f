// The threads of the CPU backends.
#pragma once

#include <cstdint>
#include <functional>

namespace cubind {

/// How many tasks can run at once: the processors that this process may use.
int worker_count();

/// Runs task(0) .. task(count - 1) on a shared pool and the calling thread, and rethrows the first exception.
/// Tasks run with denormals kept and rounding to nearest, whatever the caller has set: XLA's threads flush to zero.
/// It may be called from many threads, from a task, and after a fork.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task);

}  // namespace cubind
