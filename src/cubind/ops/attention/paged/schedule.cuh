// Reads the offsets and lengths, and deals the sequences out: those with few queries to stream-K, and prompts to the
// kernel that holds many rows, longest first. That is block 0. The others clear the rows that are in no sequence.
#pragma once

#include "cubind/ops/attention/paged/query_tile.cuh"

namespace cubind::attention::paged {

/// What a prompt's item costs besides its keys, in steps, and what more if its results must be merged.
inline constexpr float kItemSteps = 1;
inline constexpr float kMergeSteps = 2;
inline constexpr int kMostPromptSplits = 64;

/// The largest value up to this thread, and of the whole block.
__device__ __forceinline__ Scan<int> running_max(int value) {
  __shared__ int of_warps[kScheduleThreads / 32];
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) value = max(value, __shfl_up_sync(kWholeWarp, value, distance));
  __syncthreads();
  if (lane_index() == 31) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  Scan<int> largest = {value, value};
#pragma unroll
  for (int warp = 0; warp < kScheduleThreads / 32; ++warp) {
    largest.total = max(largest.total, of_warps[warp]);
    if (warp < threadIdx.x / 32) largest.before = max(largest.before, of_warps[warp]);
  }
  return largest;
}

/// A thread's sequence. One past the batch has no queries.
struct Sequence {
  uint32_t entry, q_begin, q_len;
  uint32_t short_tiles, prompt_tiles;  ///< In one head group. One of them is 0.
  int length;
  int most_keys, mean_keys;  ///< Of its tiles.
};

/// All threads call `visit` together, each with another sequence. An offset is kept within the length, and raised to
/// those before it.
template <class Visit>
__device__ __forceinline__ void for_each_sequence(const Params& params, const Dealing& dealing, const Visit& visit) {
  const uint32_t batch = params.batch_sizes[0].value;
#pragma unroll 1
  for (uint32_t first_entry = 0; first_entry < dealing.entries * batch; first_entry += batch) {
    int reached = 0;
#pragma unroll 1
    for (uint32_t first = 0; first < batch; first += kScheduleThreads) {
      const uint32_t at = first + threadIdx.x;
      const bool exists = at < batch;
      const Entry entry(params, first_entry + min(at, batch - 1));
      const int length = clamp(*entry.of(params.kv_lengths), 0, params.kv_len);
      Sequence sequence = {first_entry + at, 0, exists ? params.q_len : 0};
      if (params.has_offsets) {
        const int* offsets = entry.of(params.q_offsets) + min(at, batch - 1);
        const int end = min(offsets[1], int(params.q_len));
        const Scan<int> begin = running_max(clamp(offsets[0], reached, params.q_len));
        reached = begin.total;
        sequence.q_begin = begin.before;
        sequence.q_len = exists ? max(end, begin.before) - begin.before : 0;
      }
      const uint32_t rows = sequence.q_len * params.group_heads.value;
      const bool is_prompt = sequence.q_len >= dealing.prompt_queries && rows >= dealing.prompt_rows;
      const int tile_rows = is_prompt ? dealing.prompt_tile_rows : dealing.tile_rows;
      sequence.prompt_tiles = is_prompt ? ceil_div(rows, tile_rows) : 0;
      sequence.short_tiles = is_prompt ? 0 : ceil_div(rows, tile_rows);
      const int tokens = min(params.group_heads.quotient(tile_rows - 1) + 1, sequence.q_len);
      const int widest = params.rule.has_left ? params.rule.left + tokens : length;
      sequence.length = length;
      sequence.most_keys = min(length, widest);
      sequence.mean_keys =
          (sequence.most_keys + clamp(length - int(sequence.q_len) + tokens, 0, sequence.most_keys)) / 2;
      visit(sequence);
    }
  }
}

/// Of all the prompts, in all head groups.
struct PromptWork {
  float tiles = 0, steps = 0;
};

/// The steps that a split should have: a block's fair share, or less if that ends sooner in whole waves.
__device__ __forceinline__ float steps_of_split(const Dealing& dealing, PromptWork work) {
  const float blocks = dealing.prompt_blocks;
  const float mean = work.steps / fmaxf(work.tiles, 1);
  float best = fmaxf(work.steps / blocks, 2 * mean);
  float soonest = ceilf(work.tiles / blocks) * (mean + kItemSteps);
#pragma unroll 1
  for (int waves = 1; waves * dealing.prompt_blocks <= dealing.slots; ++waves) {
    const float splits = floorf(fminf(waves * blocks / fmaxf(work.tiles, 1), mean / kFewestSplitSteps));
    const float end = waves * (mean / splits + kItemSteps + kMergeSteps);
    if (splits < 2 || end >= 0.9f * soonest) continue;
    soonest = end;
    best = mean / splits;
  }
  return fmaxf(best, kFewestSplitSteps);
}

/// Stream-K is bound by memory and prompts by arithmetic, so they run side by side, unless that would hold up the
/// prompts' longest items. A prompt's blocks take over each SM that stream-K leaves.
__device__ __forceinline__ uint32_t blocks_for_stream_k(const Dealing& dealing, float keys, PromptWork work,
                                                        uint32_t items, int longest) {
  if (dealing.decoding_weight == 0 || items == 0) return dealing.blocks;
  const float steps = keys * dealing.decoding_weight / (8 * dealing.step_keys);
  const int fair = min(int(dealing.blocks * steps / (steps + work.steps + items * kItemSteps)) + 1, dealing.blocks);
  const int spare = dealing.blocks - int(items);
  if (spare >= fair) return spare;
  return work.steps >= 1.5f * longest * dealing.blocks ? fair : dealing.blocks;
}

__device__ __forceinline__ void deal(const Params& params, const Dealing& dealing, Cut* prompt_cuts) {
  __shared__ int2 ranked[kScheduleThreads];
  const Schedule& schedule = params.schedule;
  const uint32_t groups = params.groups.value;
  const auto steps_of = [&](int keys) { return ceil_div(keys, dealing.step_keys); };
  for (uint32_t cut = threadIdx.x; cut < dealing.slots / 2; cut += kScheduleThreads) prompt_cuts[cut].pieces = 0;

  Counts counts = {};
  PromptWork work;
  float short_keys = 0;
  for_each_sequence(params, dealing, [&](const Sequence& sequence) {
    const Scan<uint32_t> place = scan_block(sequence.short_tiles);
    for (uint32_t tile = 0; tile < sequence.short_tiles; ++tile) {
      schedule.tiles[counts.q_tiles + place.before + tile] = {sequence.entry, sequence.q_begin, sequence.q_len,
                                                              tile * dealing.tile_rows};
    }
    counts.q_tiles += place.total;
    // Each tile of stream-K has an overhead of about this many keys.
    short_keys += float(sequence.short_tiles * groups) * (sequence.mean_keys + 128);
    work.tiles += sequence.prompt_tiles * groups;
    work.steps += float(sequence.prompt_tiles * groups) * steps_of(sequence.mean_keys);
  });
  counts.q_tiles *= groups;
  work.tiles = scan_block(work.tiles).total;

  int longest = 0;
  if (work.tiles > 0) {
    work.steps = scan_block(work.steps).total;
    short_keys = scan_block(short_keys).total;
    const float split_steps = steps_of_split(dealing, work);
    int64_t slots = 0;
    for_each_sequence(params, dealing, [&](const Sequence& sequence) {
      const uint32_t tiles = sequence.prompt_tiles * groups;
      uint32_t splits = clamp(int(steps_of(sequence.mean_keys) / split_steps + 0.5f), 1, kMostPromptSplits);
      const int64_t own_slots = splits > 1 ? int64_t{tiles} * splits : 0;
      const Scan<int64_t> slot = scan_block(own_slots);
      if (slots + slot.before + own_slots > dealing.slots) splits = 1;
      const int cost = ceil_div(steps_of(sequence.most_keys), splits);

      const Scan<uint32_t> place = scan_block(uint32_t{tiles > 0});
      if (tiles > 0) ranked[place.before] = {cost, int(tiles * splits)};
      __syncthreads();
      uint32_t rank = counts.prompts;
      uint32_t first_item = counts.items;
      for (uint32_t other = 0; other < place.total; ++other) {
        const auto [its_cost, its_items] = ranked[other];
        const bool is_ahead = its_cost > cost || (its_cost == cost && other < place.before);
        rank += is_ahead;
        first_item += is_ahead ? its_items : 0;
        counts.items += its_items;
        longest = max(longest, its_cost);
      }
      if (tiles > 0) {
        schedule.prompts[rank] = {sequence.entry, sequence.q_begin, sequence.q_len,
                                  first_item,     splits,           uint32_t(slots + slot.before),
                                  sequence.length};
      }
      counts.prompts += place.total;
      slots += slot.total;
    });
  }
  counts.blocks = blocks_for_stream_k(dealing, short_keys, work, counts.items, longest);
  if (threadIdx.x == 0) *schedule.counts = counts;
}

/// They see no key.
__device__ __forceinline__ void clear_other_rows(const Params& params, const Dealing& dealing) {
  const uint32_t batch = params.batch_sizes[0].value;
  const uint32_t row_chunks = params.v_dim / 8;
  const uint32_t thread = (blockIdx.x - 1) * kScheduleThreads + threadIdx.x;
  const uint32_t threads = (gridDim.x - 1) * kScheduleThreads;
#pragma unroll 1
  for (uint32_t index = 0; index < dealing.entries; ++index) {
    const Entry entry(params, index * batch);
    const int* offsets = entry.of(params.q_offsets);
    int last = 0;
    for (uint32_t at = threadIdx.x; at <= batch; at += kScheduleThreads) last = max(last, offsets[at]);
    const uint32_t end = min(running_max(last).total, int(params.q_len));
    const uint32_t begin = clamp(offsets[0], 0, params.q_len);
    const int64_t first_row = int64_t{index} * (params.q_len * params.heads);
    const auto clear_tokens = [&](uint32_t first, uint32_t tokens) {
      uint4* chunks = reinterpret_cast<uint4*>(params.out) + (first_row + first * params.heads) * row_chunks;
      for (int64_t at = thread; at < int64_t{tokens * params.heads} * row_chunks; at += threads) chunks[at] = {};
      for (uint32_t at = thread; params.lse != nullptr && at < tokens * params.heads; at += threads) {
        const uint32_t head = at / tokens;
        params.lse[first_row + (head * params.q_len + first + at % tokens)] =
            params.sinks.data == nullptr ? -infinity() : entry.of(params.sinks)[head];
      }
    };
    clear_tokens(0, begin);
    clear_tokens(end, params.q_len - end);
  }
}

extern "C" __global__ void __launch_bounds__(kScheduleThreads, 1)
    schedule(const __grid_constant__ Params params, const __grid_constant__ Dealing dealing, Cut* prompt_cuts) {
  join_chain_of_kernels();
  if (blockIdx.x == 0) {
    deal(params, dealing, prompt_cuts);
  } else {
    clear_other_rows(params, dealing);
  }
}

}  // namespace cubind::attention::paged
