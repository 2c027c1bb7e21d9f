// All that a call does to its scores beyond the fixed rules, as one Program: bias, score_mod, mask_mod and dropout.
#pragma once

#include "cubind/dispatch/op.h"
#include "cubind/ops/attention/shared/function/interpreter.h"

namespace cubind::attention {

struct Functions {
  /// An input of the call. It is dense, and not empty. Before its own axes come those of vmap, each of which may be 1.
  struct Array {
    std::string name;
    DType dtype = DType::kFloat32;
    Shape shape;  ///< Its own axes.
    /// The backward op then has the output "d_" + name: float32, with these axes after the whole ones of vmap.
    bool has_gradient = false;
  };

  /// Each visible pair adds slope * (the gradient of `score`) to the element that `load` has read.
  struct Term {
    ir::Id load, slope;
  };

  ir::Program program;
  std::vector<Array> arrays;  ///< By Node::array.

  // Each is kNone if the call has no such thing.
  ir::Id score = ir::kNone;    ///< The logit, in base e. -inf hides a key. For a hidden pair it may be NaN.
  ir::Id visible = ir::kNone;  ///< It need not be computed in a block whose bit of `whole_blocks` is set.
  ir::Id kept = ir::kNone;     ///< False for a weight that dropout clears. The denominator still counts it.
  float kept_scale = 1;        ///< Multiplies the other weights.

  // For the backward op, if there is a `score`.
  ir::Id slope = ir::kNone;  ///< The derivative of `score` by the leaf kScore. Often it is the constant 1.
  std::vector<Term> terms;

  [[nodiscard]] bool empty() const { return score == ir::kNone && visible == ir::kNone && kept == ir::kNone; }
};

/// True for the name of an input that may be among Functions::arrays, or of its gradient.
bool is_read_by_functions(std::string_view operand);
/// True if functions_of would not be empty. It parses nothing.
bool has_functions(const Call& call);
/// The call must have passed its op's checks.
Functions functions_of(const Call& call);
/// For the interpreter. `data_of` finds one entry of vmap by the array's name.
std::vector<ir::HostArray> host_arrays(const Functions& functions,
                                       const std::function<const void*(const std::string&)>& data_of);

/// For the ops' declarations. These add to what they are given.
std::vector<AttributeRule> with_function_attributes(std::vector<AttributeRule> own);
std::vector<OperandRule> with_function_inputs(const Call& call, std::vector<OperandRule> own);
std::vector<OperandRule> with_function_gradients(const Call& call, std::vector<OperandRule> own);
void check_functions(const Call& call, const Sizes& sizes, Guards& guards);
/// Those of `axes` along which the functions allow a call to be cut.
std::vector<Independent> where_functions_allow(const Call& call, std::vector<Independent> axes);

/// For the typed entries. `side` is "score" or "mask", and an empty text is no function.
void add_function(Call& call, std::string_view side, const std::string& text, const std::vector<Spec>& arrays);

}  // namespace cubind::attention
