#include "cubind/ops/attention/sparse/sm90/forward_tiling.h"

#include <algorithm>
#include <array>

#include "cubind/base/error.h"
#include "cubind/ops/attention/sparse/function/planned.h"
#include "cubind/ops/attention/sparse/sm90/staged_array.h"

namespace cubind::attention {
namespace {

/// The most splits of a tile, and the most times that their tasks fill the card. That bounds their scratch.
constexpr int kMostSplits = 256;
constexpr int kMostWaves = 4;
/// merge_splits takes as long as so many steps to start, and as one more for so many rows.
constexpr int kMergeSteps = 2;
constexpr int kMergedRowsPerStep = 700;

class Tiler {
 public:
  Tiler(const Problem& problem, const DeviceInfo& gpu) : p_(problem), gpu_(gpu), dim_(tile_width(problem)) {}

  ForwardTiling choose() {
    if (dim_ > 256) {
      choose_widest();
    } else {
      choose_rows();
      choose_keys();
    }
    const int wanted = knob("forward_splits", 0);
    const int waves = wanted > 0 ? 0 : best_waves();
    const auto splits_on = [&](const Expr& sms) {
      return waves == 0 ? Expr(std::max(wanted, 1)) : splits_for(waves, sms);
    };
    // A stored Plan may run on another card than it was made for.
    t_.splits = splits_on(Expr::sm_count());
    t_.is_surely_split = (splits_on(gpu_.sm_count) > 1).surely();
    // JAX takes minutes to simplify the exact size in symbolic dimensions, so those get its bound.
    const bool is_exact = waves == 0 || (tiles().is_known() && longest_steps().is_known() && merge_steps().is_known());
    t_.scratch_rows = is_exact ? product(p_.batch) * p_.heads * p_.q_len * (t_.splits > 1).value() * t_.splits
                               : waves * tasks_per_sm() * 64 * t_.warpgroups * Expr::sm_count();
    return t_;
  }

 private:
  [[nodiscard]] int knob(std::string_view name, int otherwise) const {
    return static_cast<int>(p_.call.knob(name, otherwise));
  }

  void require(bool legal, std::string_view name, std::string_view reason) const {
    if (!legal) throw InvalidArgument(p_.call.op, ": config sets ", name, " to ", knob(name, 0), ", but ", reason);
  }

  /// The tasks that keep an SM busy. Memory bounds those with few rows, and one of them has enough loads in flight.
  [[nodiscard]] int tasks_per_sm() const { return dim_ <= 128 && fits_one_tile(1) ? 1 : t_.pipelines; }
  [[nodiscard]] int64_t tasks_per_wave() const { return gpu_.sm_count * tasks_per_sm(); }

  [[nodiscard]] Expr tiles() const {
    return max(product(p_.batch) * p_.kv_heads * ceil_div(p_.heads / p_.kv_heads, t_.heads) *
                   ceil_div(p_.q_len, 64 * t_.warpgroups / t_.heads),
               1);
  }

  /// Why a tile cannot hold so many heads, or nothing.
  [[nodiscard]] std::string_view why_not_packed(int warpgroups, int heads) const {
    const int tokens = 64 * warpgroups / heads;
    if (p_.has_mask() && p_.block_size % tokens != 0) return "a tile must lie within one block of the mask";
    if (heads == 1) return {};
    const bool share_lists = (p_.mask_heads == 1).surely() || p_.mask_heads.same_as(p_.kv_heads);
    if (p_.has_mask() && !share_lists) return "each head has a mask of its own";
    if (tokens % 16 == 0) return {};
    if (warpgroups == 3) return "three warpgroups take at most 4";
    if (runs_function(p_.call)) return "a function needs 16 queries of each head in a tile";
    return p_.has_segments() ? "segment_ids and q_offsets need 16 queries of each head in a tile" : "";
  }

  /// Of a KV head. The heads of a shard are not known, so it packs only as many as cost nothing if there is just one.
  [[nodiscard]] Expr tiles_of_group(int warpgroups, int heads) const {
    const Expr q_len = p_.q_len.known_or(kMaxLength);
    const Expr group = (p_.heads / p_.kv_heads).known_or(min(max(64 / max(q_len, 1), 1), 8));
    return ceil_div(group, heads) * ceil_div(q_len, 64 * warpgroups / heads);
  }

  /// Heads are packed while that saves an eighth of the tiles.
  [[nodiscard]] int best_heads(int warpgroups) const {
    int best = 1;
    for (int heads = 2; heads <= 64; heads *= 2) {
      if (!why_not_packed(warpgroups, heads).empty()) continue;
      if ((8 * tiles_of_group(warpgroups, heads) <= 7 * tiles_of_group(warpgroups, best)).surely()) best = heads;
    }
    return best;
  }

  [[nodiscard]] bool fits_one_tile(int warpgroups) const {
    return (tiles_of_group(warpgroups, best_heads(warpgroups)) <= 1).surely();
  }

  /// At dim 64 the softmax outweighs the products, and more than two warpgroups in a block hide more of it.
  [[nodiscard]] bool suits_many_warpgroups() const {
    return dim_ == 64 && !p_.has_mask() && !has_many_rules(p_) && !has_heavy_function();
  }

  /// Only dropout and a small staged bias are known to leave registers and shared memory for more warpgroups.
  [[nodiscard]] bool has_heavy_function() const {
    if (p_.call.has("score_mod") || p_.call.has("mask_mod")) return true;
    if (!p_.call.has_input("bias")) return false;
    const std::optional<StagedArray> staged = staged_array(p_);
    return !staged || staged->item_bytes > 2;
  }

  /// On a diagonal, a tile of 192 rows computes 64 hidden keys more for each query than one of 64. Up to this length
  /// that costs more than sharing the keys saves.
  [[nodiscard]] bool is_short_triangle() const { return p_.right && (p_.kv_len <= 1536).surely(); }

  [[nodiscard]] int usual_warpgroups() const {
    if (p_.has_mask()) return p_.block_size / 64;
    if (fits_one_tile(1)) return 1;
    if (!suits_many_warpgroups() || has_functions(p_.call)) return 2;
    for (const int warpgroups : {2, 3, 4}) {
      if (fits_one_tile(warpgroups)) return warpgroups;
    }
    return is_short_triangle() ? 1 : 3;
  }

  [[nodiscard]] int usual_pipelines() const {
    if (dim_ == 64 && p_.block_size == 64 && !has_many_rules(p_) && !has_functions(p_.call) && !fits_one_tile(1))
      return 3;
    if (!suits_many_warpgroups() || knob("forward_step_keys", 0) == 128) return t_.warpgroups == 1 ? 2 : 1;
    if (t_.warpgroups > 1) return t_.warpgroups == 2 ? 2 : 1;
    if (has_few_keys()) return 4;
    return fits_one_tile(1) ? 2 : 3;
  }

  [[nodiscard]] bool has_few_keys() const { return (p_.kv_len <= 64).surely(); }

  /// One tile of 64 rows fills a block, whatever the knobs say. A block of 128 keys is two of its steps.
  void choose_widest() {
    t_.warpgroups = t_.pipelines = 1;
    t_.heads = best_heads(1);
    t_.step_keys = t_.block = p_.has_mask() ? p_.block_size : 64;
  }

  void choose_rows() {
    t_.warpgroups = knob("forward_warpgroups", usual_warpgroups());
    require(!p_.has_mask() || t_.warpgroups == p_.block_size / 64, "forward_warpgroups",
            concat("a mask with blocks of ", p_.block_size, " needs ", p_.block_size / 64));
    require(t_.warpgroups < 3 || dim_ == 64, "forward_warpgroups",
            "more than two have registers enough only for dim 64");
    t_.pipelines = knob("forward_pipelines", usual_pipelines());
    const int in_block = t_.warpgroups * t_.pipelines;
    const int most = dim_ == 64 ? 4 : 2;
    require(in_block >= 2, "forward_pipelines", "a block needs two warpgroups");
    require(in_block <= most, "forward_pipelines",
            concat("that makes ", in_block, " warpgroups, and at this dim a block has at most ", most));
    t_.heads = knob("forward_tile_heads", best_heads(t_.warpgroups));
    const std::string_view reason = why_not_packed(t_.warpgroups, t_.heads);
    require(reason.empty(), "forward_tile_heads", reason);
  }

  void choose_keys() {
    const bool lacks_smem = dim_ > 128 && t_.warpgroups == 1;
    const bool lacks_registers = t_.warpgroups * t_.pipelines == 4;
    const bool only_64 = lacks_smem || lacks_registers;
    int usual = p_.has_mask() && dim_ > 64 ? p_.block_size : 128;
    if (only_64 || (!p_.has_mask() && has_few_keys())) usual = 64;
    require(!lacks_registers || p_.block_size != 128, "forward_pipelines", "four warpgroups cannot take blocks of 128");
    t_.step_keys = knob("forward_step_keys", usual);
    t_.block = p_.has_mask() ? p_.block_size : t_.step_keys;
    require(t_.step_keys % t_.block == 0, "forward_step_keys", concat("a step takes whole blocks of ", t_.block));
    require(!only_64 || t_.step_keys == 64, "forward_step_keys",
            lacks_smem ? "past dim 128 shared memory allows only 64" : "four warpgroups have registers only for 64");
  }

  [[nodiscard]] Expr longest_steps() const {
    Expr keys = p_.has_mask() ? p_.max_count * t_.block : p_.kv_len;
    const int tokens = 64 * t_.warpgroups / t_.heads;
    if (p_.right && !p_.bottom_right) keys = min(keys, p_.q_len + *p_.right);
    if (p_.left && p_.right) keys = min(keys, tokens + t_.block + *p_.left + *p_.right);
    return ceil_div(keys, t_.step_keys);
  }

  [[nodiscard]] Expr merge_steps() const {
    return kMergeSteps + product(p_.batch) * p_.heads * p_.q_len / kMergedRowsPerStep;
  }

  /// As many as fill so many SMs `waves` times, if each still has two steps, and halving them would pay for the merge.
  [[nodiscard]] Expr splits_for(int waves, const Expr& sms) const {
    const Expr half = longest_steps() / 2;
    const Expr most = min(half, kMostSplits) * (half > merge_steps()).value();
    return max(min(waves * tasks_per_sm() * sms / tiles(), most), 1);
  }

  /// In steps, if each task costs `task_steps` besides its own.
  [[nodiscard]] Expr time_with(const Expr& splits, int task_steps) const {
    const Expr longest = longest_steps();
    Expr mean = longest;
    if (p_.right && !p_.left && !p_.has_mask()) mean = max(longest - p_.q_len / (2 * t_.step_keys), longest / 2);
    // The lengths are on the device, and seldom all the longest.
    if (p_.call.has_input("kv_lengths")) mean = mean / 2;
    const Expr tasks = tiles() * splits;
    const Expr each = ceil_div(mean, splits) + task_steps;
    const Expr in_waves = ceil_div(tasks, gpu_.sm_count * t_.pipelines) * each;
    return max(max(in_waves, tasks * each / tasks_per_wave()), ceil_div(longest, splits) + task_steps);
  }

  /// How many times the tasks of split keys should fill the card, or 0 if whole keys end first.
  [[nodiscard]] int best_waves() const {
    if ((tiles() > kMostWaves * tasks_per_wave() / 2).surely() || (longest_steps() < 4).surely()) return 0;
    int best = 0;
    Expr best_time = time_with(1, 1);
    for (int waves = 1; waves <= kMostWaves; ++waves) {
      const Expr time = time_with(splits_for(waves, gpu_.sm_count), 2) + merge_steps();
      const Condition is_sooner = time < best_time;
      if (is_sooner.surely_not()) continue;
      // The sizes of a shard come at launch, where one wave comes to a single split if the tiles are many.
      if (!is_sooner.surely()) return 1;
      best = waves;
      best_time = time;
    }
    return best;
  }

  const Problem& p_;
  const DeviceInfo& gpu_;
  int dim_;
  ForwardTiling t_;
};

}  // namespace

int tile_width(const Problem& problem) {
  const Expr dim = max(problem.dim, problem.v_dim);
  return static_cast<int>(round_up(dim, (dim > 256).surely() ? 128 : 64).evaluate({}));
}

bool has_many_rules(const Problem& problem) {
  const Call& call = problem.call;
  const std::array rules = {problem.left.has_value(), problem.right.has_value(), call.has_input("kv_lengths"),
                            call.has_input("kv_block_sizes")};
  return problem.has_segments() || std::ranges::count(rules, true) > 1;
}

ForwardTiling tile_forward(const Problem& problem, const DeviceInfo& gpu) { return Tiler(problem, gpu).choose(); }

}  // namespace cubind::attention
