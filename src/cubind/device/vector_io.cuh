// Loads and stores of up to 16 bytes, at aligned and unaligned addresses.
#pragma once

namespace cubind::vector_io {

template <int kCount>
struct alignas(4 * kCount) Words {
  unsigned word[kCount];
};

enum class LoadHint { kCached, kSkipL1, kSkipL1Prefetch, kEvictFirst };
enum class StoreHint { kCached, kEvictFirst };

#define CUBIND_LOAD_WORDS(instruction)                                                                    \
  if constexpr (kCount == 4) {                                                                            \
    asm volatile(instruction ".v4.b32 {%0, %1, %2, %3}, [%4];"                                            \
                 : "=r"(to.word[0]), "=r"(to.word[1]), "=r"(to.word[2]), "=r"(to.word[3])                 \
                 : "l"(from));                                                                            \
  } else if constexpr (kCount == 2) {                                                                     \
    asm volatile(instruction ".v2.b32 {%0, %1}, [%2];" : "=r"(to.word[0]), "=r"(to.word[1]) : "l"(from)); \
  } else {                                                                                                \
    asm volatile(instruction ".b32 %0, [%1];" : "=r"(to.word[0]) : "l"(from));                            \
  }

/// From global memory that the kernel does not write.
template <int kCount, LoadHint kHint = LoadHint::kCached>
__device__ __forceinline__ Words<kCount> load(const void* from) {
  Words<kCount> to;
  if constexpr (kHint == LoadHint::kCached) {
    CUBIND_LOAD_WORDS("ld.global.nc")
  } else if constexpr (kHint == LoadHint::kSkipL1) {
    CUBIND_LOAD_WORDS("ld.global.nc.L1::no_allocate")
  } else if constexpr (kHint == LoadHint::kSkipL1Prefetch) {
    CUBIND_LOAD_WORDS("ld.global.nc.L1::no_allocate.L2::256B")
  } else {
    CUBIND_LOAD_WORDS("ld.global.cs")
  }
  return to;
}
#undef CUBIND_LOAD_WORDS

#define CUBIND_STORE_WORDS(instruction)                                                                         \
  if constexpr (kCount == 4) {                                                                                  \
    asm volatile(instruction ".v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(from.word[0]), "r"(from.word[1]), \
                 "r"(from.word[2]), "r"(from.word[3]));                                                         \
  } else if constexpr (kCount == 2) {                                                                           \
    asm volatile(instruction ".v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(from.word[0]), "r"(from.word[1]));        \
  } else {                                                                                                      \
    asm volatile(instruction ".b32 [%0], %1;" ::"l"(to), "r"(from.word[0]));                                    \
  }

/// To global memory that the kernel does not read.
template <StoreHint kHint, int kCount>
__device__ __forceinline__ void store(void* to, Words<kCount> from) {
  if constexpr (kHint == StoreHint::kCached) {
    CUBIND_STORE_WORDS("st.global")
  } else {
    CUBIND_STORE_WORDS("st.global.cs")
  }
}
#undef CUBIND_STORE_WORDS

/// Starts to bring aligned vectors into L2. It does nothing before sm_90.
__device__ __forceinline__ void prefetch(const void* from, int size_bytes) {
  if constexpr (__CUDA_ARCH__ >= 900) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(size_bytes));
  }
}

/// Reads shared memory anew each time, so that the compiler holds nothing that it has made of an earlier read.
__device__ __forceinline__ Words<4> load_shared_anew(unsigned address) {
  Words<4> to;
  asm volatile("ld.volatile.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to.word[0]), "=r"(to.word[1]), "=r"(to.word[2]), "=r"(to.word[3])
               : "r"(address)
               : "memory");
  return to;
}

/// How far an address is past a multiple of `alignment_bytes`.
__device__ __forceinline__ int misalignment(const void* address, int alignment_bytes) {
  return static_cast<int>(reinterpret_cast<unsigned long long>(address)) & (alignment_bytes - 1);
}

/// The vector that starts `skip_bytes` into `low` and ends in `high`. Registers cannot be indexed, hence the selects.
template <int kCount>
__device__ __forceinline__ Words<kCount> straddle(Words<kCount> low, Words<kCount> high, int skip_bytes) {
  unsigned both[2 * kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    both[i] = low.word[i];
    both[kCount + i] = high.word[i];
  }
#pragma unroll
  for (int step = kCount / 2; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < kCount + step; ++i) both[i] = (skip_bytes & 4 * step) != 0 ? both[i + step] : both[i];
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) low.word[i] = __funnelshift_r(both[i], both[i + 1], 8 * skip_bytes);
  return low;
}

/// Reads just `size_bytes`, one by one, and leaves the rest of the vector zero.
template <int kCount>
__device__ __noinline__ Words<kCount> load_bytes(const unsigned char* from, int size_bytes) {
  Words<kCount> to = {};
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) {
    if (i < size_bytes) to.word[i / 4] |= unsigned{from[i]} << 8 * (i % 4);
  }
  return to;
}

/// All kThreads copy the top left corner of a tile in shared memory to rows of any alignment: aligned vectors first,
/// then the bytes at both ends of each row. `place_of(row, byte)` finds them, and may swizzle whole vectors. The vector
/// after a row must be readable.
template <int kThreads, int kTileRows, int kTileRowBytes, StoreHint kHint, class PlaceOf>
__device__ __forceinline__ void store_rows(PlaceOf place_of, unsigned char* to, long long stride_bytes, int rows,
                                           int row_bytes) {
  constexpr unsigned kVectors = kTileRowBytes / 16;
#pragma unroll 4
  for (unsigned first = 0; first < kTileRows * kVectors; first += kThreads) {
    const int row = (first + threadIdx.x) / kVectors;
    const int start = (first + threadIdx.x) % kVectors * 16;
    unsigned char* line = to + row * stride_bytes;
    const int head = -misalignment(line, 16) & 15;
    if (row >= rows || head + start + 16 > row_bytes) continue;
    const auto vector_at = [&](int at) { return *reinterpret_cast<const Words<4>*>(place_of(row, at)); };
    store<kHint>(line + head + start, straddle(vector_at(start), vector_at(start + 16), head));
  }
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int row = threadIdx.x / 32; row < rows; row += kThreads / 32) {
    unsigned char* line = to + row * stride_bytes;
    const int head = min(-misalignment(line, 16) & 15, row_bytes);
    const int at = lane < 16 ? lane : head + ((row_bytes - head) & ~15) + lane - 16;
    if (at < (lane < 16 ? head : row_bytes)) line[at] = *place_of(row, at);
  }
}

}  // namespace cubind::vector_io
