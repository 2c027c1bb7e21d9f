#include "cubind/ops/attention/shared/cpu/workspace.h"

#include <array>
#include <cmath>
#include <numeric>

#include "cubind/base/float16.h"
#include "cubind/formats/encoding.cuh"

namespace cubind::attention {
namespace {

template <class Element, class Convert>
void store_lanes(std::span<const Row> rows, Range range, const Row& factors, Tokens target, const Convert& convert) {
  for (int lane = 0; lane < range.size(); ++lane) {
    auto* elements = reinterpret_cast<Element*>(target.at(range.begin + lane));
    for (const Row& row : rows) *elements++ = convert(row.lanes[lane] * factors.lanes[lane]);
  }
}

int clamp_to_tile(int64_t distance) { return static_cast<int>(std::clamp<int64_t>(distance, -kTile, kTile)); }

}  // namespace

Matrix RowTokens::load(Tokens source, Range range) {
  std::array<int64_t, kTile> tokens{};
  std::iota(tokens.begin(), tokens.end(), range.begin);
  return gather(source, std::span(tokens).first(range.size()));
}

Matrix RowTokens::gather(Tokens source, std::span<const int64_t> tokens) {
  const int64_t pitch = source.dim + kCacheLineFloats;
  const auto widen = tile_math().widen;
  for (int row = 0; row < std::ssize(tokens); ++row) {
    const std::byte* token = source.at(tokens[row]);
    if (const std::optional<float> scale = source.e4m3_scale) {
      std::transform(token, token + source.dim, &data_[row * pitch], [&](std::byte byte) {
        return mxfp8::decode(std::to_integer<int>(byte), mxfp8::Format::kE4m3) * *scale;
      });
    } else {
      widen(token, host_.problem.dtype, source.dim, &data_[row * pitch]);
    }
  }
  return {.data = data_.data(), .row_stride = pitch, .column_stride = 1};
}

LaneTokens::LaneTokens(const HostProblem& host, Range range, Tokens source) : LaneTokens(host, range, source.dim) {
  std::vector<float> token(source.dim);
  for (int lane = 0; lane < range.size(); ++lane) {
    tile_math().widen(source.at(range.begin + lane), host.problem.dtype, source.dim, token.data());
    for (int64_t row = 0; row < source.dim; ++row) rows_[row].lanes[lane] = token[row];
  }
}

void LaneTokens::add(Matrix rows, Tile weights) {
  tile_math().multiply(tile(), rows.transposed(), weights.rows, weights.height, true);
}

void LaneTokens::store(Tokens target, const Row& factors) const {
  switch (host_.problem.dtype) {
    case DType::kBfloat16:
      store_lanes<uint16_t>(rows_, range_, factors, target, [](float value) { return float_to_bf16(value); });
      break;
    case DType::kFloat16:
      store_lanes<uint16_t>(rows_, range_, factors, target, [](float value) { return float_to_fp16(value); });
      break;
    default: store_lanes<float>(rows_, range_, factors, target, std::identity());
  }
}

void LaneTokens::store(Tokens target, float factor) const {
  Row factors{};
  std::ranges::fill(factors.lanes, factor);
  store(target, factors);
}

Tile PairTile::dot_products(Matrix rows, Range range, const LaneTokens& lanes) {
  const Tile tile{.rows = rows_.data(), .height = range.size(), .width = lanes.range().size()};
  tile_math().multiply(tile, rows, lanes.rows(), lanes.dim(), false);
  return tile;
}

Tile PairTile::logits(Matrix rows, Range range, const LaneTokens& lanes, Lanes side, const HostRule& rule) {
  const Tile tile = dot_products(rows, range, lanes);
  tile_math().to_logits(tile, host_.scale, host_.softcap);

  const bool keys_in_lanes = side == Lanes::kKeys;
  const int64_t offset = range.begin - lanes.range().begin;
  Visibility visibility{.lowest = clamp_to_tile(offset + (keys_in_lanes ? rule.lowest : -rule.highest)),
                        .highest = clamp_to_tile(offset + (keys_in_lanes ? rule.highest : -rule.lowest))};
  std::array<int32_t, kTile> lane_ids{};
  if (rule.q_segment_ids != nullptr) {
    const int32_t* of_lanes = keys_in_lanes ? rule.kv_segment_ids : rule.q_segment_ids;
    std::copy_n(of_lanes + lanes.range().begin, tile.width, lane_ids.begin());
    visibility.row_ids = (keys_in_lanes ? rule.q_segment_ids : rule.kv_segment_ids) + range.begin;
    visibility.lane_ids = lane_ids.data();
  }
  if (visibility.row_ids != nullptr || visibility.lowest > 1 - tile.height || visibility.highest < tile.width - 1) {
    tile_math().hide(tile, visibility);
  }
  return tile;
}

HostSoftmax::HostSoftmax(const HostProblem& host, Range queries) : numerator_(host, queries, host.v_dim) {
  std::ranges::fill(maximum_.lanes, -INFINITY);
}

void HostSoftmax::add_sink(int lane, float sink) {
  maximum_.lanes[lane] = sink;
  denominator_.lanes[lane] = sink == -INFINITY ? 0 : 1;
}

void HostSoftmax::add(Tile logits, Matrix values, const std::function<void(Tile)>& drop) {
  tile_math().to_weights(logits, maximum_, denominator_, numerator_.tile());
  if (drop) drop(logits);
  numerator_.add(values, logits);
}

void HostSoftmax::store(Tokens out) const {
  Row factors{};
  std::ranges::transform(denominator_.lanes, factors.lanes, [](float sum) { return sum == 0 ? 0 : 1 / sum; });
  numerator_.store(out, factors);
}

float HostSoftmax::lse(int lane) const { return maximum_.lanes[lane] + std::log(denominator_.lanes[lane]); }

}  // namespace cubind::attention
