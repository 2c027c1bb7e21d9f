// The operands of a product: how an op declares them, and the validated form that every backend works from.
#pragma once

#include "cubind/dispatch/op.h"
#include "cubind/formats/operands.h"
#include "cubind/ops/matmul/shared/api.h"
#include "cubind/ops/matmul/shared/params.cuh"

namespace cubind::mxfp8 {

/// Kernels count lines, terms and tiles in 31 bits, and a tile may reach past the last line.
inline constexpr int64_t kMaxProductSize = (int64_t{1} << 31) - 1024;

/// An input, and how it is broadcast over the batch.
struct BatchedInput {
  std::string name;  ///< Of the buffer.
  Expr matrices;     ///< How many it holds.
  /// As in a BatchMap.
  struct Run {
    Expr repeats = 1;
    Expr count = 1;
  } outer, inner;

  [[nodiscard]] bool is_shared() const { return matrices.is(1); }
};

/// One side of a product. Its blocks run along k: the data is [lines, k] if rowwise, and [k, lines] if colwise.
struct Factor {
  std::string name;
  BatchedInput data;
  std::optional<BatchedInput> scales;  ///< None if the data is bf16, as only that of the projection can be.
  DType dtype = DType::kFloat8E4m3;
  bool colwise = false;
  bool padded = false;  ///< Swizzled scales are too.
  bool swizzled = false;
  Scaling scaling = Scaling::kMx;
  Expr lines;       ///< m or n.
  ScaleShape grid;  ///< Of one matrix, with its padding.

  [[nodiscard]] bool is_shared() const { return data.is_shared() && (!scales || scales->is_shared()); }
  /// The op has yet to cast it, as row_cast.h says.
  [[nodiscard]] bool is_wide() const { return scales && item_bytes(dtype) > 1; }
};

/// c [batch, m, n] = a times the transpose of b. Each size is below 2^31, and k may be 0.
struct Product {
  Expr batch;
  Expr m;  ///< Where matmul has one b and nothing tells a's rows from its batch, this counts both, and `batch` is 1.
  Expr n;
  Expr k;
  Factor a;
  Factor b;
  DType dtype = DType::kBfloat16;  ///< Of c: float32, bfloat16 or float16.
};

/// `rules`, and the attributes of each of the MXFP8 operands `names`.
std::vector<AttributeRule> with_layouts_of(std::initializer_list<std::string> names, std::vector<AttributeRule> rules);
/// Declares the data and the scales of the MXFP8 operand `name`.
void add_factor(std::vector<OperandRule>& inputs, const Call& call, const std::string& name, const std::string& data,
                const std::string& lines, const std::string& hint);
/// Passes them, for a typed entry.
void add_quantized(Call& call, const std::string& name, const std::string& data, const QuantizedSpec& operand);

/// Throws InvalidArgument for a broadcast that no BatchMap describes.
BatchedInput batched_input(const Call& call, const Sizes& sizes, const std::string& name);
Product product_of(const Call& call, const Sizes& sizes, const std::string& a_name, const std::string& b_name);
/// The operand `name` of blockwise fp8, which has the inputs `name`_data and `name`_scales and the flag
/// `name`_block_2d.
Factor blockwise_factor(const Call& call, const Sizes& sizes, const std::string& name);
/// One tall product fills tiles better than a batch of short ones, and reads b once.
void fold_batch_into_rows(Product& problem);
/// The axis of a matmul that shards without communication, if it has one.
std::vector<Independent> independent_lines(const Product& problem);
/// Op::factors of a matmul: m, n and k, in whole blocks. Padded scales keep k whole.
std::vector<Independent> matmul_factors(const Call& call, int block);
/// Checks the shapes of its scales, and its sizes.
void check_product(const Call& call, const Product& problem, Guards& guards);

}  // namespace cubind::mxfp8
