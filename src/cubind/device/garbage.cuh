// For shared memory that a kernel reads before anything has written it, and whose values it then drops.
#pragma once

namespace cubind::device {

/// On a card this is nothing. The emulator would report such a read, so there it writes NaN, which shows in any result
/// that does depend on it. One thread calls it, before a barrier.
template <int kBytes>
__device__ __forceinline__ void allow_garbage([[maybe_unused]] void* shared) {
#ifdef CUBIND_EMULATED
  static_assert(kBytes % sizeof(uint4) == 0);
  for (int at = 0; at < kBytes / sizeof(uint4); ++at) static_cast<uint4*>(shared)[at] = {~0U, ~0U, ~0U, ~0U};
#endif
}

}  // namespace cubind::device
