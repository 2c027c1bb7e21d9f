// The tables of inverted lists, and the launches that make and read them.
#include "cubind/ops/attention/gather/planner.h"

namespace cubind::attention::gather {
namespace {

/// The sort counts them in shared memory.
constexpr int64_t kMostKeyTiles = 16384;
/// The merge has a bit for each.
constexpr int64_t kMostListTiles = 64;
/// The forward pass takes the tables in this many rounds at most, which share the scratch for pieces.
constexpr int kRounds = 8;
/// A round with fewer bytes of pieces would leave much of the card idle at its end.
constexpr int64_t kLeastRoundBytes = 256 << 20;

Expr list_tiles_of(const Problem& problem) { return problem.top_k * (problem.entry_keys / 64); }

int64_t query_rows_of(const Problem& problem) {
  int64_t rows = 4;
  while (rows < 64 && !(problem.group() <= rows).surely()) rows *= 2;
  return rows;
}

}  // namespace

bool can_invert(const Planner& planner) {
  const Problem& p = planner.problem;
  const bool fits = planner.dim % 64 == 0 && planner.dim <= 192 && planner.v_dim % 64 == 0 && planner.v_dim <= 128;
  return planner.gpu.arch.sm == 90 && p.has_v && fits && p.entry_keys % 64 == 0 && p.q_len.is_known() &&
         ((p.group() <= 64) & (p.top_k > 0) & (list_tiles_of(p) <= kMostListTiles) & (p.kv_len <= 64 * kMostKeyTiles))
             .surely();
}

bool pays_to_invert(const Planner& planner, Pass pass) {
  const Problem& p = planner.problem;
  const int largest_group = pass == Pass::kBackward ? 64 : 32;
  // Each tile of keys should be listed often enough to fill a few steps, and the steps should fill the card.
  return ((p.group() <= largest_group) & (p.q_len * list_tiles_of(p) >= 16 * ceil_div(p.kv_len, 64))).surely() &&
         !(planner.groups * list_tiles_of(p) < 8192).surely();
}

void add_inverted(Planner& planner, Pass pass) {
  const Problem& p = planner.problem;
  const bool is_forward = pass == Pass::kForward;
  const int64_t step_queries = 64 / query_rows_of(p);
  const Expr list_tiles = list_tiles_of(p);
  const Expr kv_tiles = ceil_div(p.kv_len, 64);
  // With many keys a chunk grows, so that its tiles are still listed 16 times each.
  const int64_t forced = p.call.knob("chunk", 0);
  const Expr longest = forced != 0 ? Expr(forced) : max(1024, 16 * kv_tiles / list_tiles);
  const Expr chunks = ceil_div(p.q_len, longest);
  const Expr chunk = max(ceil_div(p.q_len, max(chunks, 1)), 1);
  const Expr count = product(p.batch) * p.kv_heads * chunks;
  const Expr most_steps = chunk * list_tiles / step_queries + min(kv_tiles, chunk * list_tiles);
  const int64_t run = p.call.knob("run", 16);
  const Expr runs = ceil_div(most_steps, run);

  Fields<Tables> tables;
  tables.set(tables->step_counts, planner.add_scratch("step_counts", {count}, DType::kInt32))
      .set(tables->steps, planner.add_scratch("steps", {count, most_steps, 2}, DType::kInt32))
      .set(tables->pairs, planner.add_scratch("pairs", {count, most_steps, step_queries}, DType::kInt32))
      .set(tables->list_tiles, divisor_fields(list_tiles))
      .set(tables->chunk, chunk)
      .set(tables->chunks, chunks)
      .set(tables->most_steps, most_steps)
      .set(tables->run, run);
  const int64_t tile_columns = is_forward ? 2 * planner.dim + planner.v_dim : 2 * (planner.dim + planner.v_dim + 64);
  const int64_t smem_bytes = 128 * tile_columns + (kMostRun * (8 + 4 * step_queries) + 1023) / 1024 * 1024;
  const std::vector constants = {
      Constants("Inversion").set("query_rows", 64 / step_queries).set("smem_bytes", smem_bytes)};
  const auto launch_main = [&](const char* header, const char* kernel, const Expr& own, const Argument& last) {
    planner.launch(
        header, kernel,
        {.grid = {own * runs}, .block = {128}, .smem_bytes = smem_bytes, .args = {planner.params, tables, last}},
        constants);
  };
  planner.launch("inverted/tables", "invert_lists<>",
                 {.grid = {count},
                  .block = {kSortThreads},
                  .smem_bytes = 8 * round_up(kv_tiles, 4096),
                  .args = {planner.params, tables}},
                 {Constants("Inversion").set("query_rows", 64 / step_queries)});
  if (!is_forward) {
    planner.add_backward(true, [&](const Argument& gradients) {
      launch_main("inverted/backward", "inverted_backward", count, gradients);
    });
    return;
  }

  const Expr table_rows = chunk * list_tiles * p.group();
  const Expr least = kLeastRoundBytes / max(table_rows * planner.v_dim * 2, 1);
  // A symbolic size of scratch must be a simple bound.
  const Expr in_round = min(count, max(ceil_div(count, kRounds), least)).known_or(ceil_div(count, kRounds) + least);
  const Buffer& values = planner.add_scratch("piece_values", {in_round, table_rows, planner.v_dim}, p.dtype);
  const Buffer& weights = planner.add_scratch("piece_weights", {in_round, table_rows, 2}, DType::kFloat32);
  for (int round = 0; round < kRounds && !(in_round * round >= count).surely(); ++round) {
    const Expr own = max(min(in_round, count - in_round * round), 0);
    Fields<Pieces> pieces;
    pieces.set(pieces->values, values).set(pieces->weights, weights).set(pieces->first_table, in_round * round);
    launch_main("inverted/forward", "inverted_forward<>", own, pieces);
    planner.launch("inverted/forward", "merge_pieces<>",
                   {.grid = {own * chunk},
                    .block = {kRowwiseThreads},
                    .args = {planner.params, tables, pieces, planner.whole_results()}},
                   constants);
  }
}

}  // namespace cubind::attention::gather
