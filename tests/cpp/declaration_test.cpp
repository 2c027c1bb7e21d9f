// What follows from an op's declaration.
#include "cubind/dispatch/dispatch.h"
#include "cubind/dispatch/gradient.h"
#include "fixtures.h"

namespace cubind {
namespace {

Call small_attention() {
  const Spec kv{{6, 9, 2, 8}};
  return make_call("attention", {{"q", Spec{{6, 7, 4, 8}}}, {"k", kv}, {"v", kv}, {"sinks", Spec{{4}}}});
}

TEST(Declaration, EveryOpRefusesAnUnknownAttribute) {
  for (const std::string& op : op_names()) {
    const Call call{.op = op, .attributes = {{"sofcap", 1.0}}};
    EXPECT_TRUE(throws("has no attribute sofcap; it has", [&] { infer_outputs(call); })) << op;
  }
}

TEST(Declaration, AnUnknownOperandIsRefused) {
  Call call = small_attention();
  call.inputs.push_back({"alibi", {{4}}});
  EXPECT_TRUE(throws("has no operand alibi; it has q, k, v", [&] { infer_outputs(call); }));
}

TEST(Declaration, ASplitCutsTheNamedAxesAndSharesTheRest) {
  const std::vector<Split> splits = splits_of(small_attention());
  ASSERT_EQ(splits.size(), 2);
  EXPECT_EQ(splits[0].parts.known(), 6);
  EXPECT_EQ(splits[0].axes, (std::vector{0, 0, 0, kShared, 0, 0}));
  EXPECT_EQ(splits[1].parts.known(), 2);
  EXPECT_EQ(splits[1].axes, (std::vector{2, 2, 2, 0, 2, 1}));
}

TEST(Declaration, ASplitThatWouldCutABlockIsDropped) {
  for (const int rows : {64, 70}) {
    Call call = make_call("mxfp8.quantize", {{"x", Spec{{rows, 32}}}});
    call.set("direction", "colwise");
    EXPECT_EQ(splits_of(call).size(), rows == 64 ? 1 : 0);
  }
}

TEST(Declaration, AnAxisThatMayBeMissingIsMissingInAllOperandsOrNone) {
  Call call = make_call("mxfp8.quantize_gradient", {{"g", Spec{{32}}}, {"x", Spec{{1, 32}}}});
  call.set("activation", "relu");
  EXPECT_TRUE(throws("g is float32[32]; it must be [..., m, n], like the others", [&] { infer_outputs(call); }));
}

TEST(Declaration, AGradientIsSummedOverTheAxesThatItsInputLacks) {
  const Gradient gradient = gradient_of(small_attention(), 2);
  EXPECT_EQ(gradient.op, "attention.backward");
  EXPECT_EQ(join(gradient.inputs), "q, k, v, sinks, out, lse, d_out, d_lse");
  std::vector<std::string> parts;
  parts.reserve(gradient.parts.size());
  for (const auto& [input, axes] : gradient.parts) parts.push_back(input + join(axes));
  EXPECT_EQ(join(parts), "q, k, v, sinks-2");
}

}  // namespace
}  // namespace cubind
