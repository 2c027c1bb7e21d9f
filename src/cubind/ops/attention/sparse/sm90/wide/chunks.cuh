// How the kernels for wide heads stream their operands. Shared memory holds few tiles of such a width, so each is cut
// into chunks of features, which are loaded and released one by one.
#pragma once

#include "cubind/ops/attention/sparse/sm90/roles.cuh"

namespace cubind::attention {

/// A step multiplies so many tokens by as many others.
inline constexpr int kStepTokens = kFragmentRows;
inline constexpr int kStepScores = kStepTokens / 2;
inline constexpr int kChunk = Config::chunk;

__device__ constexpr int whole_panels(int dim) { return (dim + kPanelColumns - 1) / kPanelColumns * kPanelColumns; }
__device__ constexpr int chunks_in(int width) { return (width + kChunk - 1) / kChunk; }
__device__ constexpr int width_of_chunk(int width, int chunk) {
  return width - chunk * kChunk < kChunk ? width - chunk * kChunk : kChunk;
}
inline constexpr int kKeyColumns = whole_panels(Params::dim);
inline constexpr int kValueColumns = whole_panels(Params::v_dim);

using Chunk = OperandTile<Element, kStepTokens, kChunk>;
using PackedScores = uint32_t[kStepScores / 2];

template <int kSlots>
struct ChunkRing {
  Chunk chunks[kSlots];
  OperandRing<kSlots> barriers;
};

/// The loader's end of a ring. A whole warp calls it.
template <int kSlots>
class ChunkWriter {
 public:
  __device__ __forceinline__ explicit ChunkWriter(ChunkRing<kSlots>& ring) : ring_(ring) {}

  /// Sends a chunk of the kWidth features from `first`, if they have so many.
  /// `load(chunk, done, panels, first_feature)` starts the copy.
  template <int kWidth, class Load>
  __device__ __forceinline__ void send_one(int chunk, int first, const Load& load) {
    if (chunk >= chunks_in(kWidth)) return;
    if (elect_one()) {
      const int panels = (kWidth % kChunk == 0 ? kChunk : width_of_chunk(kWidth, chunk)) / kPanelColumns;
      ring_.barriers.wait_until_free(at_);
      OperandBarrier& done = ring_.barriers.filled(at_.slot);
      done.arrive_expecting(panels * Chunk::kPanelBytes);
      load(ring_.chunks[at_.slot], done, panels, first + chunk * kChunk);
    }
    at_.advance();
  }

  template <int kWidth, class Load>
  __device__ __forceinline__ void send(const Load& load) {
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_in(kWidth); ++chunk) send_one<kWidth>(chunk, 0, load);
  }

 private:
  ChunkRing<kSlots>& ring_;
  RingPosition<kSlots> at_;
};

/// Feeds two rings in turns, with the features from `first` and `other_first`.
template <int kWidth, int kOtherWidth, class Writer, class OtherWriter, class Load>
__device__ __forceinline__ void send_side_by_side(Writer& ring, const Load& load, int first, OtherWriter& other_ring,
                                                  const Load& other_load, int other_first) {
#pragma unroll 1
  for (int chunk = 0; chunk < chunks_in(kWidth > kOtherWidth ? kWidth : kOtherWidth); ++chunk) {
    ring.template send_one<kWidth>(chunk, first, load);
    other_ring.template send_one<kOtherWidth>(chunk, other_first, other_load);
  }
}

/// A warpgroup's end of a ring. Each chunk is released once the product of the next has started, so the caller
/// releases the last.
template <int kSlots>
class ChunkReader {
 public:
  __device__ __forceinline__ explicit ChunkReader(ChunkRing<kSlots>& ring) : ring_(ring) {}

  /// Starts the products of a resident tile's rows with the streamed tokens, over kWidth features. Calls
  /// `after_earlier` as soon as all earlier products have ended. With kKeeps, it releases nothing.
  template <int kWidth, bool kKeeps = false, int kAt = 0, class Resident, class After>
  __device__ __forceinline__ void start_scores(float (&scores)[kStepScores], const Resident& tile, int first_row,
                                               int first_panel, const After& after_earlier) {
    const Chunk& chunk = ring_.chunks[ring_.barriers.take(at_)];
    start_product<Element, width_of_chunk(kWidth, kAt), kAt != 0>(
        scores, rows_of(tile, first_row, first_panel + kAt * kChunk / kPanelColumns), rows_of(chunk));
    if constexpr (kAt == 0 || !kKeeps) await_products<1>();
    if constexpr (kAt == 0) after_earlier();
    if constexpr (kAt != 0 && !kKeeps) release();
    if constexpr (kAt + 1 < chunks_in(kWidth)) {
      start_scores<kWidth, kKeeps, kAt + 1>(scores, tile, first_row, first_panel, after_earlier);
    }
  }

  /// Starts adding the streamed tokens, each times its weight. With kKept, they are those that start_scores kept.
  template <bool kKept = false, int kAt = 0, int kCount>
  __device__ __forceinline__ void start_sums(float (&sums)[kCount], const PackedScores& weights) {
    auto& part = reinterpret_cast<float (&)[width_of_chunk(2 * kCount, kAt) / 2]>(sums[kAt * kChunk / 2]);
    auto kept = oldest_;
    if constexpr (kAt != 0) kept.advance();
    const Chunk& chunk = ring_.chunks[kKept ? kept.slot : ring_.barriers.take(at_)];
    start_product<Element, kStepTokens, true>(part, weights, columns_of(chunk));
    if constexpr (kAt != 0) {
      await_products<1>();
      release();
    }
    if constexpr (kAt + 1 < chunks_in(2 * kCount)) start_sums<kKept, kAt + 1>(sums, weights);
  }

  __device__ __forceinline__ void release() {
    ring_.barriers.release(oldest_.slot);
    oldest_.advance();
  }

 private:
  ChunkRing<kSlots>& ring_;
  RingPosition<kSlots> at_;
  RingPosition<kSlots> oldest_;
};

/// The last chunk of the sums that are under way, if any are.
template <class Reader>
struct PendingChunk {
  Reader* reader;

  __device__ __forceinline__ void operator()() const {
    if (reader != nullptr) reader->release();
  }
};

/// Sums over the steps of a task. `weigh(weights, after_earlier)` finds a step's weights, passes its second argument to
/// its first start_scores, and tells whether the step was the last.
template <bool kKept = false, class Reader, int kCount, class Weigh>
__device__ __forceinline__ void sum_steps(Reader& terms, float (&sums)[kCount], const Weigh& weigh) {
  PackedScores weights;
  bool is_last = weigh(weights, PendingChunk<Reader>{nullptr});
#pragma unroll 1
  while (!is_last) {
    terms.template start_sums<kKept>(sums, weights);
    is_last = weigh(weights, PendingChunk<Reader>{&terms});
  }
  terms.template start_sums<kKept>(sums, weights);
  await_products<0>(sums);
  terms.release();
}

/// What the loader tells the math warps about each step.
template <class Step>
class StepRing {
 public:
  using Position = RingPosition<4>;

  __device__ __forceinline__ void init() { ring_.init(kMathThreads); }
  __device__ __forceinline__ void send(Position& at, const Step& step) {
    if (elect_one()) {
      ring_.wait_until_free(at);
      steps_[at.slot] = step;
      ring_.filled(at.slot).arrive();
    }
    at.advance();
  }
  __device__ __forceinline__ Step receive(Position& at) {
    const uint32_t slot = ring_.take(at);
    const Step step = steps_[slot];
    ring_.release(slot);
    return step;
  }

 private:
  Step steps_[4];
  ThreadRing<4> ring_;
};

/// Passes each thread's values to the same thread of the other warpgroup.
template <class Word, int kCount>
class Mailbox {
 public:
  __device__ __forceinline__ void init() { ring_.init(kWarpgroupThreads, kWarpgroupThreads); }
  __device__ __forceinline__ void send(RingPosition<1>& at, const Word (&values)[kCount]) {
    ring_.wait_until_free(at);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) own(i) = {{values[i], values[i + 1], values[i + 2], values[i + 3]}};
    ring_.filled(0).arrive();
    at.advance();
  }
  /// Calls `take(i, value)` for each.
  template <class Take>
  __device__ __forceinline__ void receive(RingPosition<1>& at, const Take& take) {
    ring_.take(at);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const Four four = own(i);
#pragma unroll
      for (int j = 0; j < 4; ++j) take(i + j, four.words[j]);
    }
    ring_.release(0);
  }

 private:
  struct alignas(16) Four {
    Word words[4];
  };

  __device__ __forceinline__ Four& own(int first) { return fours_[first / 4][threadIdx.x % kWarpgroupThreads]; }

  Four fours_[kCount / 4][kWarpgroupThreads];
  ThreadRing<1> ring_;
};

}  // namespace cubind::attention
