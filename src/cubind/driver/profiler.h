// Names for a profiler's timeline, through NVTX.
#pragma once

#include <string>

namespace cubind {

/// False if NVTX's header was absent when cubind was built.
bool has_nvtx();

/// Names what this thread queues within the scope, in the NVTX domain "cubind". With no profiler it tests one pointer.
class ProfilerRange {
 public:
  explicit ProfilerRange(const std::string& name);
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange();
};

}  // namespace cubind
