// The typed entries of attention. docs/guides/attention.md has the contract.
#pragma once

#include "cubind/dispatch/operation.h"

namespace cubind::attention {

enum class Causal : uint8_t { kNone, kTopLeft, kBottomRight };
enum class Align : uint8_t { kNone, kTopLeft, kBottomRight };
enum class Layout : uint8_t { kBshd, kBhsd };

/// Tensors are passed in the order of these fields, without those that are left out.
struct Inputs {
  Spec q;
  Spec k;
  Spec v;
  std::optional<Spec> sinks{};
  std::optional<Spec> indices{};  ///< With counts, the block mask.
  std::optional<Spec> counts{};
  std::optional<Spec> kv_block_sizes{};
  std::optional<Spec> kv_lengths{};
  std::optional<Spec> q_segment_ids{};
  std::optional<Spec> kv_segment_ids{};
  std::optional<Spec> q_offsets{};  ///< Varlen. q, k, v and the results then have no batch.
  std::optional<Spec> kv_offsets{};
};

struct Options {
  int block_size = 128;  ///< Of the mask, if there is one.
  Causal causal = Causal::kNone;
  std::optional<int64_t> window_left{};
  std::optional<int64_t> window_right{};
  std::optional<double> scale{};
  std::optional<double> softcap{};
  Layout layout = Layout::kBshd;
  bool deterministic = false;
  BackendOptions backend{};
  Align align = Align::kNone;  ///< The diagonal of a window. Unequal lengths need it, or `causal`.
};

/// Gives out and lse.
Operation forward(const Inputs& inputs, const Options& options = {});

/// Takes the inputs of `forward`, its out and lse, d_out and, with `has_d_lse`, d_lse. Gives dq, dk, dv and, with
/// sinks, their gradient for each batch entry.
Operation backward(const Inputs& inputs, const Options& options = {}, bool has_d_lse = false);

}  // namespace cubind::attention
