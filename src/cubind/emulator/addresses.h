// The address space. Each buffer or variable lies in the middle of a window of its own, so an address that is far out
// of bounds still tells which one was meant.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <string>

namespace cubind::emulator {

inline constexpr int kWindowBits = 36;
inline constexpr int64_t kMaxRegionBytes = int64_t{1} << (kWindowBits - 1);

constexpr uint64_t window_of(uint64_t address) { return address >> kWindowBits; }
constexpr uint64_t base_of(uint64_t window) { return (window << kWindowBits) + kMaxRegionBytes; }

inline constexpr uint64_t kSharedWindow = 1;
inline constexpr uint64_t kLocalWindow = 2;
inline constexpr uint64_t kFunctionWindow = 3;
inline constexpr uint64_t kArgumentWindow = 4;
inline constexpr uint64_t kGridBarrierWindow = 5;
inline constexpr uint64_t kFirstBufferWindow = 6;
inline constexpr uint64_t kFirstVariableWindow = 2048;

/// As on the card, an address in shared memory has the block's rank in its cluster above its offset, and the first
/// KiB is not the kernel's.
inline constexpr int kRankShift = 24;
inline constexpr int64_t kFirstSharedOffset = 1024;

/// A thread's local memory starts here, so that null is not in it.
inline constexpr int64_t kFirstLocalOffset = 16;
inline constexpr int64_t kMaxLocalBytes = int64_t{512} << 10;

constexpr int64_t align_up(int64_t offset, int64_t alignment) {
  return (offset + alignment - 1) / alignment * alignment;
}

/// A buffer, a variable or a launch's arguments.
struct Region {
  std::string name;
  std::byte* data = nullptr;
  int64_t bytes = 0;
  bool is_writable = false;
};

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};

template <class Item>
using Zeroed = std::unique_ptr<Item[], Free>;

/// The pages that are never touched cost nothing.
template <class Item>
Zeroed<Item> zeroed(size_t count) {
  Zeroed<Item> items(static_cast<Item*>(std::calloc(count + 1, sizeof(Item))));
  if (!items) throw std::bad_alloc();
  return items;
}

}  // namespace cubind::emulator
