// Tiles of 16-bit elements in shared memory, and the 64-row matrices that a warpgroup holds in registers.
//
// Of such a matrix, a thread's value 4 * j + 2 * h + e lies in row fragment_row() + 8 * h and column
// fragment_column() + 8 * j + e. Packed in pairs, in the same order, the values are wgmma's A operand.
#pragma once

#include "cubind/device/math.cuh"

namespace cubind::device {

inline constexpr int kFragmentRows = 64;
inline constexpr int kPanelColumns = 64;

/// Panels of 64 columns, each with the 128-byte swizzle of TMA and wgmma.
template <class Element, int kRows, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kRowBytes = kPanelColumns * sizeof(Element);
  static constexpr int kPanelBytes = kRows * kRowBytes;

  Element panels[kPanels][kRows][kPanelColumns];

  __device__ __forceinline__ Element* at(int panel, int row) { return panels[panel][row]; }
  __device__ __forceinline__ const Element* at(int panel, int row) const { return panels[panel][row]; }

  /// What this lane gives ldmatrix or stmatrix for its warp's 16 rows and the 16 columns of `step`.
  __device__ __forceinline__ uint32_t matrix_address(int first_row, int step) const {
    const uint32_t row = first_row + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16;
    const uint32_t chunk = (threadIdx.x / 16 % 2) ^ (threadIdx.x % 8);
    return ((shared_address(this) + row * kRowBytes + chunk * 16) ^ (step % 4 * 32)) + step / 4 * kPanelBytes;
  }
};

/// A place in an OperandTile, which no thread can load from or store to.
struct OperandAddress {
  uint32_t address;
};

__device__ __forceinline__ uint32_t shared_address(OperandAddress place) { return place.address; }

/// A Tile that TMA alone writes and wgmma alone reads. Both use the async proxy, so handing it on needs no fence.
template <class Element, int kRows, int kColumns>
class OperandTile {
 public:
  static constexpr int kPanels = Tile<Element, kRows, kColumns>::kPanels;
  static constexpr int kPanelBytes = Tile<Element, kRows, kColumns>::kPanelBytes;

  __device__ __forceinline__ OperandAddress at(int panel, int row) const {
    return {shared_address(tile_.at(panel, row))};
  }

 private:
  Tile<Element, kRows, kColumns> tile_;
};

__device__ __forceinline__ int fragment_row() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }
__device__ __forceinline__ int fragment_column() { return threadIdx.x % 4 * 2; }

template <int kCount>
__device__ __forceinline__ void clear(float (&values)[kCount]) {
  // A loop over a range may stay rolled if a lambda has captured the array, which then goes to the stack.
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = 0;
}

template <class Element, int kPairs>
__device__ __forceinline__ void pack_fragment(uint32_t (&pairs)[kPairs], const float (&values)[2 * kPairs]) {
#pragma unroll
  for (int i = 0; i < kPairs; ++i) pairs[i] = Element::pack(values[2 * i], values[2 * i + 1]);
}

template <int kPairs, class SharedTile>
__device__ __forceinline__ void load_fragment(uint32_t (&pairs)[kPairs], const SharedTile& tile, int first_row) {
#pragma unroll
  for (int i = 0; i < kPairs; i += 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[i]), "=r"(pairs[i + 1]), "=r"(pairs[i + 2]), "=r"(pairs[i + 3])
                 : "r"(tile.matrix_address(first_row, i / 4))
                 : "memory");
  }
}

template <int kPairs, class SharedTile>
__device__ __forceinline__ void store_fragment(SharedTile& tile, int first_row, int first_panel,
                                               const uint32_t (&pairs)[kPairs]) {
#pragma unroll
  for (int i = 0; i < kPairs; i += 4) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     tile.matrix_address(first_row, 4 * first_panel + i / 4)),
                 "r"(pairs[i]), "r"(pairs[i + 1]), "r"(pairs[i + 2]), "r"(pairs[i + 3])
                 : "memory");
  }
}

/// Scales one of this thread's two rows and writes it to global memory, unless `row` is null. The four lanes that
/// share the row first trade pairs, so that each stores 16 bytes at once. `columns` is a multiple of 8.
template <class Element, int kCount>
__device__ __forceinline__ void store_row(Element* row, const float (&values)[kCount], int half, float scale,
                                          int columns = 2 * kCount) {
#pragma unroll
  for (int first = 0; first < kCount / 4; first += 4) {
    uint32_t pairs[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int at = 4 * (first + j) + 2 * half;
      pairs[j] = at < kCount ? Element::pack(values[at] * scale, values[at + 1] * scale) : 0;
    }
#pragma unroll
    for (int bit = 1; bit <= 2; ++bit) {
      const bool upper = (threadIdx.x & bit) != 0;
#pragma unroll
      for (int low = 0; low < 4; ++low) {
        if ((low & bit) != 0) continue;
        const uint32_t traded = __shfl_xor_sync(kWholeWarp, upper ? pairs[low] : pairs[low + bit], bit);
        pairs[low] = upper ? traded : pairs[low];
        pairs[low + bit] = upper ? pairs[low + bit] : traded;
      }
    }
    if (row != nullptr && static_cast<int>(first + threadIdx.x % 4) * 8 < columns)
      reinterpret_cast<uint4*>(row)[first + threadIdx.x % 4] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}

}  // namespace cubind::device
