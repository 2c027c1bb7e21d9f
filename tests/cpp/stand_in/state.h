// What the stand-in's entry points share. One lock guards all of it.
#pragma once

#include <map>
#include <mutex>
#include <thread>

#include "stand_in/stand_in.h"

struct CUctx_st {  // NOLINT(readability-identifier-naming)
  int device;
  int sm;
  int sm_count;
  int smem_bytes;
};

namespace stand_in {

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread;
  bool lost = false;
};

struct State {
  std::mutex mutex;
  std::map<std::string, int64_t, std::less<>> calls;
  std::map<std::string, CUresult, std::less<>> failures;
  std::map<CUstream, Capture> captures;
  std::vector<Work> work;
};
State& state();

/// Null if the thread has none.
CUcontext current_context();

/// CUDA_SUCCESS unless a capture forbids this thread the calls that are unsafe during one. That capture is then lost.
CUresult check_unsafe_call();

/// Records work on the current device.
CUresult queue(CUstream stream, Work work);

/// The body of every entry point runs in this.
template <class Body>
CUresult entry(std::string_view function, const Body& body) {
  const std::scoped_lock lock(state().mutex);
  ++state().calls[std::string(function)];
  if (const auto failure = state().failures.extract(std::string(function))) return failure.mapped();
  return body();
}

/// For an entry point that needs a current context.
template <class Body>
CUresult entry_in_context(std::string_view function, const Body& body) {
  return entry(function, [&] { return current_context() == nullptr ? CUDA_ERROR_INVALID_CONTEXT : body(); });
}

/// For an entry point that only writes a value.
template <class Target, class Value>
CUresult give(Target* target, Value value) {
  *target = value;
  return CUDA_SUCCESS;
}

}  // namespace stand_in
