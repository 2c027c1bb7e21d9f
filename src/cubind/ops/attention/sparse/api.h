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
  std::optional<Spec> bias{};          ///< Of rank 4. Any axis may be 1.
  std::optional<Spec> seed{};          ///< An int32 scalar, for dropout.
  std::optional<Spec> whole_blocks{};  ///< From `block_lists`.
  /// For functions with varlen, all int32: each query's sequence, and each token's position in its own.
  std::optional<Spec> q_sequences{};
  std::optional<Spec> q_positions{};
  std::optional<Spec> kv_positions{};
  std::vector<Spec> score_arrays{};  ///< Those that Options::score_mod declares.
  std::vector<Spec> mask_arrays{};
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
  std::string score_mod{};     ///< In the stored form of docs/internals/functions.md.
  std::string mask_mod{};
  double dropout = 0;
  int gradients = 0;  ///< Bit 0 asks for that of the bias, and bit 1 + i for that of score_arrays[i].
  bool return_max_logit = false;
};

/// Gives out, lse and, if asked, max_logit.
Operation forward(const Inputs& inputs, const Options& options = {});

/// Takes the inputs of `forward`, its out and lse, d_out and, with `has_d_lse`, d_lse. Gives dq, dk, dv and, with
/// sinks, their gradient for each batch entry. Those that Options::gradients asks for follow, in float32.
Operation backward(const Inputs& inputs, const Options& options = {}, bool has_d_lse = false);

}  // namespace cubind::attention
