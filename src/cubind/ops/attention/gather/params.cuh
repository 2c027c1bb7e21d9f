// The parameters of the kernels. The planner compiles their declarations too, and fills them by name.
#pragma once

#include "cubind/ops/attention/shared/rule.cuh"

namespace cubind::attention::gather {

/// A *group* is the heads of one query that share a KV head, and so a list. Groups are numbered as [batch entry, token,
/// KV head], and *rows* as [group, head]. Rows of keys are numbered as they lie in k.
struct Params {
  const void *q, *k, *v;
  const int *indices, *counts;
  const float* sinks;
  int groups, group_heads, q_len, kv_len, kv_heads, list_heads, top_k;
  int batch;       ///< The caller's own. Its entries share sinks.
  int kv_sharing;  ///< Batch entries that share keys.
  int shift;       ///< Query i sees no key after i + shift.
  Rule rule;
};

/// Where the forward pass leaves its results. With several splits, those of split s of a row go to row * splits + s.
struct Results {
  void* out;
  float* lse;
  float4* split_sums;
  float2* split_weights;
  int splits;
};

struct Gradients {
  const void* d_out;
  const float2* statistics;  ///< For each row, its lse in base 2 and minus its delta.
  void* dq;
  float *dq_sums, *dk_sums, *dv_sums;  ///< Laid out as row_sums.cuh says.
};

/// The lists turned inside out. A *table* has those of one KV head for one chunk of a batch entry's queries. A *step*
/// is a tile of 64 keys and as many of the queries that list it as fill 64 rows.
struct Tables {
  int* step_counts;
  int2* steps;  ///< The tile, and how many of its keys the table's queries see.
  int* pairs;   ///< For each step's queries, query in the chunk * list_tiles + place in its list, or -1.
  device::Divisor list_tiles;
  int chunk, chunks, most_steps;
  int run;  ///< The steps that one block takes.
};

/// For each head of each pair of some tables: its result over that tile alone, and its weight as in a Partial.
struct Pieces {
  void* values;
  float2* weights;
  int first_table;
};

inline constexpr int kRowwiseThreads = 256;
inline constexpr int kSortThreads = 1024;
inline constexpr int kMostRun = 64;

}  // namespace cubind::attention::gather
