#include "cubind/base/parallel.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

namespace cubind {
namespace {

class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

struct Job {
  int64_t count;
  const std::function<void(int64_t)>* task;
  std::atomic<int64_t> next = 0;
  std::atomic_flag failed;
  std::exception_ptr failure;
  int helpers = 0;  ///< Pool threads inside drain(); guarded by the pool's mutex.

  void drain() {
    const DefaultFloatEnvironment environment;
    try {
      for (int64_t index = next++; index < count; index = next++) (*task)(index);
    } catch (...) {
      next = count;
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  }
};

class Pool {
 public:
  /// Never destroyed, since its threads outlive main. A forked child has none of them, and makes its own.
  static Pool& shared() {
    static std::atomic<Pool*> current = nullptr;
    Pool* pool = current;
    if (pool != nullptr && pool->owner_ == getpid()) return *pool;
    auto fresh = std::make_unique<Pool>();
    if (!current.compare_exchange_strong(pool, fresh.get())) return *pool;
    fresh->start();
    return *fresh.release();
  }

  void run(Job& job) {
    std::unique_lock lock(mutex_);
    jobs_.push_back(&job);
    lock.unlock();
    work_.notify_all();
    job.drain();
    lock.lock();
    jobs_.remove(&job);
    idle_.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  void start() {
    try {
      for (int thread = 1; thread < worker_count(); ++thread) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      return;  // At a limit on threads, fewer do the same work.
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      work_.wait(lock, [&] { return !jobs_.empty(); });
      Job& job = *jobs_.front();
      ++job.helpers;
      lock.unlock();
      job.drain();
      lock.lock();
      jobs_.remove(&job);
      if (--job.helpers == 0) idle_.notify_all();
    }
  }

  pid_t owner_ = getpid();
  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable idle_;
  std::list<Job*> jobs_;
};

}  // namespace

int worker_count() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  Job job{.count = count, .task = &task};
  if (count > 1) {
    Pool::shared().run(job);
  } else {
    job.drain();
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace cubind
