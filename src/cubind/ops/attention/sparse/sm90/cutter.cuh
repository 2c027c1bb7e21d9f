// Decides where the items of a queue are cut, so that no pipeline is left idle. One block does it all.
//
// Items that are fewer than the pipelines, or all alike, end in a wave that fills only part of the card. The lists of
// that wave are laid end to end, and each pipeline gets an equal share (stream-K). Taken longest first, the two pieces
// of a share meet again. But the columns of a head then read its queries at different times. So where those outgrow L2,
// all the lists are cut into the same number of pieces.
//
// Any other items even each other out, and only those that would outlast the rest are cut.
#pragma once

#include "cubind/ops/attention/sparse/sm90/params.cuh"

namespace cubind::attention {

/// A list of `cost` entries, cut at each multiple of `length` less `offset`.
struct Cut {
  int cost, length, offset, pieces;

  __device__ __forceinline__ int start_of(int piece) const { return clamp(piece * length - offset, 0, cost); }
};

class Cutter {
 public:
  /// All the threads of the block call it together.
  template <class Cost>
  __device__ Cutter(int items, const Pieces& pieces, Cost cost_of) : first_shared_(items) {
    __shared__ int highest_cost;
    if (threadIdx.x == 0) highest_cost = 0;
    const int each = ceil_div(items, blockDim.x);
    own_.begin = min(threadIdx.x * each, items);
    own_.end = min(own_.begin + each, items);
    const int last_wave = pieces.slots == 0 ? items : items - items % pieces.pipelines;
    int64_t own_cost = 0;
    int64_t own_wave_cost = 0;
    int own_highest = 0;
#pragma unroll 4
    for (int item = own_.begin; item < own_.end; ++item) {
      const int cost = cost_of(item);
      own_cost += cost;
      own_wave_cost += item >= last_wave ? cost : 0;
      own_highest = max(own_highest, cost);
    }
    total_ = scan_block(own_cost).total;
    if (pieces.slots == 0) return;
    own_highest = __reduce_max_sync(kWholeWarp, own_highest);
    if (lane_index() == 0) atomicMax(&highest_cost, own_highest);
    const Scan<int64_t> wave = scan_block(own_wave_cost);
    const bool are_alike = int64_t{highest_cost} * items <= total_ + total_ / 16;
    const bool outgrows_l2 = items - last_wave > pieces.columns_in_l2;
    const int64_t fair_share = total_ / pieces.pipelines;
    if (are_alike && outgrows_l2) {
      first_cut_ = last_wave;
      longest_ = best_length(highest_cost, items - last_wave, pieces);
    } else if (last_wave == 0 && outgrows_l2 && fair_share >= 16 * kLeastGain &&
               highest_cost <= fair_share * (pieces.slots / items)) {
      longest_ = kShortestPiece;
      most_pieces_ = pieces.slots / items;
    } else if (are_alike || last_wave == 0) {
      // Each border between two shares makes at most two pieces.
      const int shares = min(pieces.pipelines, pieces.slots / 2);
      const int64_t share = max((wave.total + shares - 1) / shares, int64_t{kLeastGain / 2});
      if (share + kLeastGain > highest_cost) return;
      first_shared_ = last_wave;
      share_ = share;
      own_offset_ = wave.before % share;
    } else if (highest_cost > fair_share + kLeastGain) {
      // An item above this length has fewer than 2 * cost / longest pieces, so all of them fit the slots.
      longest_ = min(max(2 * total_ / pieces.slots + 1, int64_t{kShortestPiece}), int64_t{longest_});
    }
  }

  __device__ __forceinline__ int64_t total() const { return total_; }

  /// Calls `visit(item, cut)` for a run of items. The threads' runs follow each other.
  template <class Cost, class Visit>
  __device__ __forceinline__ void for_own_items(Cost cost_of, Visit visit) const {
    int offset = own_offset_;
    for (int item = own_.begin; item < own_.end; ++item) {
      const int cost = cost_of(item);
      Cut cut = {cost, cost, 0, 1};
      if (item >= first_shared_) {
        cut = {cost, share_, offset, max(1, ceil_div(offset + cost, share_))};
        offset = (offset + cost) % share_;
      } else if (item >= first_cut_ && cost > longest_) {
        cut.pieces = min(ceil_div(cost, longest_), most_pieces_);
        cut.length = ceil_div(cost, cut.pieces);
      }
      visit(item, cut);
    }
  }

 private:
  /// In entries of a list, about what it costs to save the pieces' sums and join them.
  static constexpr int kLeastGain = 512 / Params::block;
  static constexpr int kShortestPiece = 16;

  /// Each thread tries one number of pieces for `count` lists. The time is that of the waves which they then take.
  static __device__ int best_length(int cost, int count, const Pieces& pieces) {
    __shared__ unsigned long long best;
    if (threadIdx.x == 0) best = ~0ULL;
    __syncthreads();
    const int cuts = threadIdx.x;
    if (cuts == 0 || (cuts + 1) * count <= pieces.slots) {
      const int length = ceil_div(cost, cuts + 1);
      const uint64_t waves = ceil_div((cuts + 1) * count, pieces.pipelines);
      const uint64_t time = waves * (length + (cuts > 0 ? kLeastGain : 0));
      atomicMin(&best, time << 32 | length);
    }
    __syncthreads();
    return static_cast<int>(best);
  }

  Span own_;
  int64_t total_;
  int first_shared_;
  int first_cut_ = 0;
  int share_ = 0;
  int own_offset_ = 0;
  int longest_ = 0x7FFFFFFF;
  int most_pieces_ = 0x7FFFFFFF;
};

}  // namespace cubind::attention
