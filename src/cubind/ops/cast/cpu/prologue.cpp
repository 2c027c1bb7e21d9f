#include "cubind/ops/cast/cpu/prologue.h"

#include <cmath>
#include <numeric>

#include "cubind/base/parallel.h"

namespace cubind::mxfp8::cpu {
namespace {

Tile moved(Tile tile, Index start, Index stride) {
  tile.start = start;
  tile.stride = stride;
  return tile;
}

/// A run of a tile's columns that lies within one half of a gated gradient.
struct Run {
  Source u;
  Source w;
  Source g;
  bool second_half;
  void* results;
  Tile place;
  float* sums;  ///< Null without a bias gradient.
};

/// Each form gets a loop of its own: one that asks for the form is not vectorized.
template <Activation kActivation>
void evaluate_row(Form form, bool second_half, int blocks, const std::array<Row<float>, 3>& in, Row<float>& values) {
  const auto loop = [&](bool gated, bool backward, bool second) {
    const Form fixed = {.activation = kActivation, .gated = gated, .backward = backward};
    for (int block = 0; block < blocks; ++block) {
      for (int i = 0; i < kBlock; ++i) {
        values[block][i] = evaluate(fixed, {.u = in[0][block][i], .w = in[1][block][i], .g = in[2][block][i]}, second);
      }
    }
  };
  if (second_half) {
    loop(true, true, true);
  } else if (form.gated) {
    form.backward ? loop(true, true, false) : loop(true, false, false);
  } else {
    form.backward ? loop(false, true, false) : loop(false, false, false);
  }
}

void evaluate_run(Form form, Run run) {
  const int blocks = run.place.blocks();
  std::array<Row<float>, 3> in;
  Row<float> values;
  Row<float> sums;
  for (Row<float>& operand : in) std::fill_n(operand.begin(), blocks, Block<float>{});
  std::fill_n(sums.begin(), blocks, Block<float>{});
  const std::array<const Source*, 3> sources = {&run.u, &run.w, &run.g};
  for (int row = 0; row < run.place.rows; ++row) {
    for (size_t at = 0; at < sources.size(); ++at) {
      const Source& from = *sources[at];
      if (from.data != nullptr) widen_row(from.data, from.dtype, from.tile, row, in[at]);
    }
    const bool second = run.second_half;
    switch (form.activation) {
      case Activation::kNone: std::copy_n(in[2].begin(), blocks, values.begin()); break;
      case Activation::kGelu: evaluate_row<Activation::kGelu>(form, second, blocks, in, values); break;
      case Activation::kSilu: evaluate_row<Activation::kSilu>(form, second, blocks, in, values); break;
      case Activation::kRelu: evaluate_row<Activation::kRelu>(form, second, blocks, in, values); break;
      case Activation::kQuickGelu: evaluate_row<Activation::kQuickGelu>(form, second, blocks, in, values); break;
      case Activation::kSquaredRelu: evaluate_row<Activation::kSquaredRelu>(form, second, blocks, in, values); break;
    }
    for (int block = 0; form.dbias && block < blocks; ++block) {
      for (int i = 0; i < kBlock; ++i) sums[block][i] += values[block][i];
    }
    narrow_row(run.results, run.g.dtype, run.place, row, [&](int block, int i) { return values[block][i]; });
  }
  if (run.sums != nullptr) std::memcpy(run.sums, sums.data(), run.place.columns * sizeof(float));
}

/// The mean of x - center over one row of `n` elements, or that of its square.
float row_mean(const void* x, DType dtype, Index start, Index n, float center, bool squared) {
  double total = 0;
  Row<float> values;
  for (Index column = 0; column < n; column += kTileColumns) {
    const Tile part = {.start = start + column, .columns = static_cast<int>(std::min(kTileColumns, n - column))};
    widen_row(x, dtype, part, 0, values);
    for (int at = part.columns; at % kBlock != 0; ++at) values[at / kBlock][at % kBlock] = center;
    Block<float> sums = {};
    for (int block = 0; block < part.blocks(); ++block) {
      for (int i = 0; i < kBlock; ++i) {
        const float offset = values[block][i] - center;
        sums[i] += offset * (squared ? offset : 1.0F);
      }
    }
    total += std::accumulate(sums.begin(), sums.end(), 0.0);
  }
  return static_cast<float>(total / static_cast<double>(n));
}

void normalize_tile(Source x, Source gamma, Source beta, const RowStats* stats, void* results, Tile place) {
  Row<float> gammas;
  Row<float> betas;
  Row<float> values;
  widen_row(gamma.data, gamma.dtype, gamma.tile, 0, gammas);
  // With a mean of 0 and a beta of -0, LayerNorm's formula gives the bits of any other.
  constexpr Form kGeneral = {.norm = Normalization::kLayer, .beta = true};
  for (int block = 0; block < place.blocks(); ++block) betas[block].fill(-0.0F);
  if (beta.data != nullptr) widen_row(beta.data, beta.dtype, beta.tile, 0, betas);
  for (int row = 0; row < place.rows; ++row) {
    widen_row(x.data, x.dtype, x.tile, row, values);
    write_row<float>(results, place, row, [&, of_row = stats[row]](int block, int i) {
      return normalize(kGeneral, values[block][i], of_row, gammas[block][i], betas[block][i]);
    });
  }
}

}  // namespace

Prologue::Prologue(const Problem& problem, const Call& call, const HostTensors& tensors)
    : problem_(problem),
      m_(value_of(problem.m)),
      n_(value_of(problem.n)),
      strips_(value_of(problem.strips())),
      matrices_per_gamma_(value_of(problem.batch / max(problem.gammas, 1))) {
  const auto array = [&](std::string_view name) {
    const Spec* spec = call.find(name);
    return spec == nullptr ? Array{} : Array{.data = tensors.get(name), .dtype = spec->dtype};
  };
  x_ = array("x");
  g_ = array("g");
  gamma_ = array("gamma");
  beta_ = array("beta");
  if (problem.form.dbias) column_sums_.resize(value_of(problem.batch) * strips_ * n_);
  if (problem.is_norm()) find_stats(tensors.get<float>("mean"), tensors.get<float>("rstd"));
}

void Prologue::find_stats(float* mean, float* rstd) {
  const Index rows = value_of(problem_.batch) * m_;
  const Index per_task = 1 + kBlock * kTileColumns / (n_ + 1);
  const bool centers = problem_.form.norm == Normalization::kLayer;
  stats_.resize(rows);
  parallel_for(value_of(ceil_div(rows, per_task)), [&](Index task) {
    for (Index row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row) {
      const auto mean_of = [&](float center, bool squared) {
        return with_best_isa([&](Isa) { return row_mean(x_.data, x_.dtype, row * n_, n_, center, squared); });
      };
      const float center = centers ? mean_of(0, false) : 0.0F;
      const float variance = mean_of(center, true);
      stats_[row] = {.mean = center, .rstd = 1.0F / std::sqrt(variance + static_cast<float>(problem_.epsilon))};
      if (mean != nullptr) mean[row] = center;
      if (rstd != nullptr) rstd[row] = stats_[row].rstd;
    }
  });
}

Source Prologue::operator()(const Tile& tile) {
  if (!problem_.has_prologue()) return (problem_.form.backward ? g_ : x_).at(tile);
  thread_local std::vector<std::byte> values;
  values.resize(std::max(values.size(), sizeof(float) * tile.rows * tile.columns));
  const Tile place = moved(tile, 0, tile.columns);
  problem_.is_norm() ? normalize(tile, place, values.data()) : activate(tile, place, values.data());
  return {.data = values.data(), .dtype = problem_.is_norm() ? DType::kFloat32 : problem_.wide, .tile = place};
}

void Prologue::activate(const Tile& tile, const Tile& place, void* values) {
  const Form& form = problem_.form;
  const Index h = form.gated && form.backward ? n_ / 2 : n_;
  const Index x_stride = form.gated ? 2 * h : h;
  const Index row = tile.matrix * m_ + tile.row;
  const Index end = tile.column + tile.columns;
  for (Index column = tile.column; column < end;) {
    const bool second_half = column >= h;
    const Index in_half = column % h;
    Tile run = place;
    run.columns = static_cast<int>(std::min(end - column, h - in_half));
    const auto source = [&](const void* data, Index stride, Index shift) {
      return Source{.data = data, .dtype = problem_.wide, .tile = moved(run, row * stride + in_half + shift, stride)};
    };
    const Run operands = {
        .u = source(x_.data, x_stride, 0),
        .w = source(form.gated && !second_half ? x_.data : nullptr, x_stride, h),
        .g = source(g_.data, h, 0),
        .second_half = second_half,
        .results = values,
        .place = moved(run, column - tile.column, place.stride),
        .sums = form.dbias ? &column_sums_[(tile.matrix * strips_ + tile.strip) * n_ + column] : nullptr};
    with_best_isa([&](Isa) { evaluate_run(form, operands); });
    column += run.columns;
  }
}

void Prologue::normalize(const Tile& tile, const Tile& place, void* values) const {
  const Tile of_gamma = moved(tile, tile.matrix / matrices_per_gamma_ * n_ + tile.column, 0);
  with_best_isa([&](Isa) {
    normalize_tile(x_.at(tile), gamma_.at(of_gamma), beta_.at(of_gamma), &stats_[tile.matrix * m_ + tile.row], values,
                   place);
  });
}

void Prologue::sum_dbias(const std::vector<Strip>& strips, float* dbias) const {
  const Index groups = value_of(max(problem_.groups, 1));
  const Index across = value_of(ceil_div(n_, kTileColumns));
  parallel_for(value_of(problem_.batch) * across, [&](Index task) {
    const Index matrix = task / across;
    const Index first = task % across * kTileColumns;
    const Index columns = std::min(kTileColumns, n_ - first);
    for (Index group = 0; group < groups; ++group)
      std::fill_n(dbias + (matrix * groups + group) * n_ + first, columns, 0);
    for (Index strip = matrix * strips_; strip < (matrix + 1) * strips_; ++strip) {
      const Index group = strips.empty() ? 0 : strips[strip].group;
      if (group == groups) continue;
      float* sums = dbias + (matrix * groups + group) * n_ + first;
      for (Index column = 0; column < columns; ++column) sums[column] += column_sums_[strip * n_ + first + column];
    }
  });
}

}  // namespace cubind::mxfp8::cpu
