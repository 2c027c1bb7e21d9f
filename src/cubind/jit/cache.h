// Compiler output, kept in memory and on disk.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "cubind/driver/nvrtc.h"

namespace cubind {

/// Gives what is stored under `key`, or else stores what `compile` gives. Threads that ask for one key at once share
/// one compilation. A damaged entry is made again, and a folder that cannot be written only costs time.
std::shared_ptr<const NvrtcOutput> cached(const std::string& key, const std::function<NvrtcOutput()>& compile);

/// Counts for this process.
struct CacheStats {
  int64_t compilations = 0;
  int64_t disk_hits = 0;
  int64_t memory_hits = 0;
};
CacheStats cache_stats();

/// Forgets what is in memory, so that the next request reads the disk.
void clear_memory_cache();

}  // namespace cubind
