// The gate and its gradient in 16 bits, computed a vector at a time beside the steps of the next tile.
#pragma once

#include "cubind/ops/matmul/grouped/rows/gate_vectors.cuh"
#include "cubind/ops/matmul/grouped/sm90/panels.cuh"

namespace cubind::grouped {

/// A warp holds the first round of its sums in shared memory, and a second in registers. h is a multiple of 8.
template <class Config>
class DeferredGate {
 public:
  __device__ __forceinline__ DeferredGate(Panels& panels, const TileParams& params)
      : panels_(panels), params_(params) {}

  __device__ __forceinline__ void hold(const gemm::Work& work, int first_row,
                                       const float (&sums)[Config::columns / 2]) {
    finish();
    row_ = first_row + Panels::first_row();
    rows_ = work.row_end - row_;
    column_ = work.column;
    const int own = device::lane_index() % 16;
    pair_ = device::load_if(own < rows_, params_.pairs + row_ + own, 0);
    Panels::pack_round<kType, kGated>(words_, sums, 0);
    panels_.put(words_);
    if (kRounds > 1) Panels::pack_round<kType, kGated>(words_, sums, 1);
    done_ = kGated ? 0 : -kLookups;
  }

  __device__ __forceinline__ void step() {
    if (done_ == kSteps) return;
    if (!kGated && done_ > 0 && done_ % kVectors == 0) store_dp();
    if (kRounds > 1 && done_ == kVectors) panels_.put(words_);
    if constexpr (kGated) {
      store_gate(Place(done_));
    } else if (done_ == -kLookups) {
      look_up();
    } else if (done_ >= -1 && done_ < kRounds * kVectors) {
      const Vector u = u_;
      const Vector w = w_;
      load_hidden(Place(done_ + 1));
      if (done_ >= 0) store_gradient(Place(done_), u, w);
    }
    ++done_;
  }

  __device__ __forceinline__ void finish() {
#pragma unroll 1
    while (done_ < kSteps) step();
  }

 private:
  static constexpr bool kGated = Config::gated;
  static constexpr packed::Type kType{Config::type};
  static constexpr Activation kActivation{Config::activation};
  static constexpr int kRounds = Config::columns / 128;
  static constexpr int kLanes = kGated ? 8 : 16;  ///< Those that share a row.
  static constexpr int kVectors = kLanes / 2;     ///< Of a thread in a round.
  /// The gradient's first steps bring H to L2, and then to registers.
  static constexpr int kLookups = 3;
  static constexpr int kSteps = kRounds * kVectors + (kGated ? 0 : 1);
  static_assert(Config::columns % 128 == 0);

  /// Of one of the thread's vectors, among the warp's rows and the tile's columns.
  struct Place {
    int row;
    int column;

    __device__ __forceinline__ explicit Place(unsigned vector)
        : row(vector % kVectors * (32 / kLanes) + device::lane_index() / kLanes),
          column((vector / kVectors * kLanes + threadIdx.x % kLanes) * 8) {}
  };

  __device__ __forceinline__ bool exists(Place place) const {
    return place.row < rows_ && column_ + place.column < params_.width;
  }

  /// A vector's place in a matrix whose rows have `halves` times h elements.
  template <class Element>
  __device__ __forceinline__ Element* at(Element* matrix, int row, int halves, Place place) const {
    return row_at(matrix + (column_ + place.column), row, halves * params_.width);
  }

  __device__ __forceinline__ int pair_of(Place place) const {
    return __shfl_sync(device::kWholeWarp, pair_, place.row);
  }

  __device__ __forceinline__ static void store(unsigned short* to, const Vector& vector) {
    *reinterpret_cast<Vector*>(to) = vector;
  }

  __device__ __forceinline__ void store_gate(Place place) const {
    const Vector u = panels_.vector(0, place.row);
    const Vector w = panels_.vector(1, place.row);
    const int pair = pair_of(place);
    if (!exists(place)) return;
    store(at(params_.result.wide, row_ + place.row, 1, place), gate_vector<kType>(kActivation, u, w));
    keep_hidden(params_, pair, column_ + place.column, u, w);
  }

  __device__ __forceinline__ void look_up() {
    weight_ = float_at(params_.weights, pair_);
    if (device::lane_index() % 16 >= rows_) return;
    const unsigned short* half = params_.x + (2LL * pair_ + device::lane_index() / 16) * params_.width;
#pragma unroll
    for (int first = 0; first < Config::columns; first += 64) {
      if (column_ + first < params_.width) device::prefetch_to_l2(half + column_ + first);
    }
  }

  __device__ __forceinline__ void load_hidden(Place place) {
    const unsigned short* from = at(params_.x, pair_of(place), 2, place);
    const int count = place.column < Config::columns && exists(place) ? 8 : 0;
    u_ = load_vector(from, count, true);
    w_ = load_vector(from + params_.width, count, true);
  }

  /// Its part of dp takes the place of its vector of D, which costs less than shuffles.
  __device__ __forceinline__ void store_gradient(Place place, const Vector& u, const Vector& w) const {
    const float weight = __shfl_sync(device::kWholeWarp, weight_, place.row);
    Vector& d = panels_.vector(threadIdx.x / 8 % 2, place.row);
    const GradientVectors parts = gradient_vectors<kType>(kActivation, u, w, Vector(d), weight);
    d.word[device::lane_index() / 8] = __float_as_uint(exists(place) ? parts.dp : 0.0F);
    if (!exists(place)) return;
    const int row = row_ + place.row;
    unsigned short* to = at(params_.result.wide, row, 2, place);
    store(to, parts.du);
    store(to + params_.width, parts.dw);
    if (params_.weighted.wide != nullptr) store(at(params_.weighted.wide, row, 1, place), parts.weighted);
  }

  /// Of the round that has just ended. Two lanes share a row.
  __device__ __forceinline__ void store_dp() const {
    const int row = device::lane_index() / 2;
    const int part = column_ / kSide + done_ / kVectors - 1;
    float sum = 0;
    __syncwarp();
#pragma unroll
    for (int chunk = 0; chunk < 8; ++chunk) {
      sum += __uint_as_float(panels_.vector(threadIdx.x % 2, row, chunk).word[threadIdx.x % 4]);
    }
    sum = device::sum_of_lanes<2>(sum);
    if (threadIdx.x % 2 != 0 || row >= rows_ || part >= params_.tiles_across.value) return;
    *row_at(params_.dp_parts + part, row_ + row, params_.tiles_across.value) = sum;
  }

  Panels& panels_;
  const TileParams& params_;
  int done_ = kSteps;
  int row_;
  int rows_;
  int column_;
  int pair_;  ///< Each lane looks up one of the warp's rows.
  float weight_;
  Vector u_;
  Vector w_;
  Panels::Words words_;
};

}  // namespace cubind::grouped
