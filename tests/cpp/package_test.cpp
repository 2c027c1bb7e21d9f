// What the public header offers: arrays, typed entries, saved Plans and the fallback policy.
#include "cubind/cubind.h"
#include "fixtures.h"
#include "stand_in/stand_in.h"

namespace cubind {
namespace {

using stand_in::call_count;
using stand_in::take_work;

TEST(DeviceArray, ItsDestructorCallsNothingAndTheNextAllocationFrees) {
  free_dropped_memory();
  auto array = std::make_unique<DeviceArray>(Spec{{4}}, 1);
  auto copy = std::make_unique<DeviceArray>(*array);
  const int64_t frees = call_count("cuMemFree");
  array.reset();
  free_dropped_memory();
  EXPECT_EQ(call_count("cuMemFree"), frees);
  const int64_t calls = call_count();
  copy.reset();
  EXPECT_EQ(call_count(), calls);
  const DeviceArray next({{0}});
  EXPECT_EQ(call_count("cuMemFree"), frees + 1);
}

TEST(DeviceArray, RefusesBadSizes) {
  EXPECT_TRUE(throws("from 0 up", [] { DeviceArray({{-1}}); }));
  EXPECT_TRUE(throws("from 0 up", [] { DeviceArray({{Expr::sm_count()}}); }));
  std::array<std::byte, 15> host{};
  EXPECT_TRUE(throws("has 16 bytes", [&] { DeviceArray({{4}}).download(host); }));
}

TEST(OwnScratch, FollowsTheInputsSizesAndIsFreedOnAnError) {
  Plan plan("demo");
  const Expr n = Expr::dim(0, 0);
  plan.add_input("x", {{n}});
  plan.add_output("out", {{2 * n}});
  const Buffer& first = plan.add_scratch("first", {{n}});
  const Buffer& second = plan.add_scratch("second", {{Expr::sm_count()}});
  plan.fill(first, Expr(0));
  plan.fill(second, Expr(0));
  const std::filesystem::path path = fresh_folder() / "demo.plan";
  save_plan(plan, path);
  const Executable executable(load_plan(path));

  const DeviceArray x({{65}}, 1);
  const std::array<Tensor, 1> inputs = {x};
  const DeviceArray out(executable.output_specs(1, inputs).at(0), 1);
  EXPECT_EQ(out.shape(), std::vector<int64_t>{130});
  EXPECT_EQ(executable.scratch_bytes(1, inputs), (std::vector<int64_t>{260, 456}));
  take_work();
  executable.launch(1, nullptr, {x, out});
  const auto work = take_work();
  ASSERT_EQ(work.size(), 4);
  EXPECT_EQ(work[1].to, work[0].to);
  EXPECT_EQ(work[2].to, work[0].to + 512);
  EXPECT_LE(work[2].to + work[2].bytes, work[0].to + work[0].bytes);

  EXPECT_TRUE(throws("out is float32[65]", [&] { executable.launch(1, nullptr, {x, x}); }));
  EXPECT_EQ(take_work().back().kind, "free");
  EXPECT_TRUE(throws("but got 1", [&] { executable.launch(1, nullptr, {x}); }));
}

TEST(TypedEntries, Mxfp8MakesARoundTripOnTheCpu) {
  const std::array<int64_t, 2> shape = {2, 1};
  const std::array<int64_t, 2> scales_shape = {1, 1};
  std::array<float, 2> x = {450, 1};
  std::array<uint8_t, 2> data{};
  uint8_t scale = 0;
  const Tensor wide{x.data(), DType::kFloat32, shape};
  const Tensor narrow{data.data(), DType::kFloat8E5m2, shape};
  const Tensor scales{&scale, DType::kFloat8E8m0, scales_shape};
  const Operation quantize =
      mxfp8::quantize(wide.spec(), {.direction = mxfp8::Direction::kColwise, .format = mxfp8::Format::kE5m2});
  quantize.run_on_cpu({wide, narrow, scales});
  EXPECT_EQ(scale, 121);
  EXPECT_EQ(data, (std::array<uint8_t, 2>{0x77, 0x54}));
  mxfp8::dequantize(narrow.spec(), scales.spec(), {.direction = mxfp8::Direction::kColwise})
      .run_on_cpu({narrow, scales, wide});
  EXPECT_EQ(x, (std::array<float, 2>{448, 1}));

  EXPECT_TRUE(throws("null pointer", [&] { quantize.run_on_cpu({wide, narrow, {}}); }));
  EXPECT_TRUE(throws("from 0 up", [] { mxfp8::quantize({{-32}}); }));
  EXPECT_TRUE(throws("x is int32[32]", [] { mxfp8::quantize({{32}, DType::kInt32}); }));
}

TEST(TypedEntries, Mxfp8Multiplies) {
  const std::array<int64_t, 2> row_shape = {1, 2};
  const std::array<int64_t, 2> column_shape = {2, 1};
  const std::array<int64_t, 2> single = {1, 1};
  std::array<uint8_t, 2> one_and_two = {0x38, 0x40};
  uint8_t twice = 128;
  float sum = 0;
  const Tensor row{one_and_two.data(), DType::kFloat8E4m3, row_shape};
  const Tensor column{one_and_two.data(), DType::kFloat8E4m3, column_shape};
  const Tensor scale{&twice, DType::kFloat8E8m0, single};
  const mxfp8::QuantizedSpec a{row.spec(), scale.spec()};
  mxfp8::matmul(a, {column.spec(), scale.spec(), mxfp8::Direction::kColwise}, {.dtype = DType::kFloat32})
      .run_on_cpu({row, scale, column, scale, {&sum, DType::kFloat32, single}});
  EXPECT_EQ(sum, 20);
  EXPECT_TRUE(throws("a_data has k=2 but b_data has k=1",
                     [&] { mxfp8::matmul(a, {column.spec(), {{2, 1}, DType::kFloat8E8m0}}); }));
}

TEST(TypedEntries, Fp8Multiplies) {
  const std::array<int64_t, 2> row_shape = {1, 2};
  const std::array<int64_t, 2> single = {1, 1};
  std::array<uint8_t, 2> one_and_two = {0x38, 0x40};
  float thrice = 3;
  float sum = 0;
  const Tensor row{one_and_two.data(), DType::kFloat8E4m3, row_shape};
  const Tensor scale{&thrice, DType::kFloat32, single};
  fp8::matmul({row.spec(), scale.spec()}, {row.spec(), scale.spec(), true}, {.dtype = DType::kFloat32})
      .run_on_cpu({row, scale, row, scale, {&sum, DType::kFloat32, single}});
  EXPECT_EQ(sum, 45);
}

TEST(TypedEntries, ExpertsTakeTheirOptions) {
  const std::array<int64_t, 1> count = {1};
  const std::array<int64_t, 2> single = {1, 1};
  const std::array<int64_t, 3> in_shape = {1, 2, 1};
  const std::array<int64_t, 3> out_shape = {1, 1, 1};
  std::array<uint16_t, 2> two_and_three = {0x4000, 0x4040};
  int32_t expert = 0;
  int32_t size = 1;
  float half = 0.5;
  uint16_t result = 0;
  const Tensor x{two_and_three.data(), DType::kBfloat16, single};
  const Tensor w_in{x.data, x.dtype, in_shape};
  const Tensor w_out{x.data, x.dtype, out_shape};
  const Tensor experts{&expert, DType::kInt32, single};
  const Tensor sizes{&size, DType::kInt32, count};
  const Tensor weights{&half, DType::kFloat32, single};
  const Tensor y{&result, x.dtype, single};
  const grouped::MoeOperands operands{x.spec(), {w_in.spec()}, {w_out.spec()}, experts.spec(), weights.spec()};
  grouped::moe(operands, {.activation = mxfp8::Activation::kRelu}).run_on_cpu({x, w_in, w_out, experts, weights, y});
  EXPECT_EQ(result, 0x41C0);  // 4 * 6 * 2 / 2
  grouped::matmul(x.spec(), {w_out.spec()}, sizes.spec()).run_on_cpu({x, w_out, sizes, y});
  EXPECT_EQ(result, 0x4080);
  grouped::outer(x.spec(), x.spec(), sizes.spec(), {.dtype = DType::kFloat32, .fp8 = true})
      .run_on_cpu({x, x, sizes, {&half, DType::kFloat32, out_shape}});
  EXPECT_EQ(half, 4);
  const Spec hidden = grouped::moe(operands, {.return_hidden = true}).outputs().at(1).spec;
  EXPECT_EQ(grouped::moe_backward(operands, hidden, {.d_w_out = DType::kFloat32}).outputs().at(2).name, "d_w_out");
}

TEST(TypedEntries, TheMlaProjectionTakesBothKindsOfWeights) {
  const Spec x{{40, 64}, DType::kBfloat16};
  const Spec table{{40, 64}, DType::kFloat32};
  const Operation wide = mxfp8::mla_q_projection(x, Spec{{384, 64}, DType::kBfloat16}, table, table);
  EXPECT_EQ(concat(wide.outputs().at(3).spec), "float8_e8m0fnu[2, 2, 192]");
  const mxfp8::QuantizedSpec w{{{384, 64}, DType::kFloat8E4m3}, {{384, 2}, DType::kFloat8E8m0}};
  const Operation narrow = mxfp8::mla_q_projection(x, w, table, table);
  EXPECT_EQ(narrow.inputs().at(2).name, "w_scales");
  EXPECT_EQ(concat(narrow.outputs().at(1).spec), "float8_e8m0fnu[40, 2, 6]");
}

TEST(TypedEntries, FusedCastsTakeTheirOptions) {
  const std::array<int64_t, 2> shape = {2, 1};
  const std::array<int64_t, 2> scales_shape = {3, 1};
  const std::array<int64_t, 1> two = {2};
  const std::array<int64_t, 1> one = {1};
  std::array<float, 2> x = {2, 4};
  std::array<int32_t, 2> sizes = {1, 1};
  std::array<uint8_t, 2> data{};
  std::array<uint8_t, 3> codes{};
  std::array<float, 2> floats{};
  const Tensor wide{x.data(), DType::kFloat32, shape};
  const Tensor groups{sizes.data(), DType::kInt32, two};
  const Tensor narrow{data.data(), DType::kFloat8E4m3, shape};
  const Tensor scales{codes.data(), DType::kFloat8E8m0, scales_shape};
  const Tensor results{floats.data(), DType::kFloat32, shape};
  const mxfp8::QuantizeOptions cast = {.direction = mxfp8::Direction::kColwise,
                                       .activation = mxfp8::Activation::kSquaredRelu,
                                       .group_sizes = groups.spec()};
  mxfp8::quantize_gradient(wide.spec(), wide.spec(), {.cast = cast, .return_dbias = true})
      .run_on_cpu({wide, wide, groups, narrow, scales, results});
  EXPECT_EQ(codes, (std::array<uint8_t, 3>{122, 124, 0}));
  EXPECT_EQ(floats, (std::array<float, 2>{8, 32}));
  mxfp8::quantize(wide.spec(), cast).run_on_cpu({wide, groups, narrow, scales});
  mxfp8::dequantize(narrow.spec(), scales.spec(), {.direction = cast.direction, .group_sizes = groups.spec()})
      .run_on_cpu({narrow, scales, groups, results});
  EXPECT_EQ(floats, (std::array<float, 2>{4, 16}));

  const Tensor gamma{x.data(), DType::kFloat32, one};
  mxfp8::quantize_norm(wide.spec(), gamma.spec(), std::nullopt, {.epsilon = 0, .return_stats = true})
      .run_on_cpu(
          {wide, gamma, narrow, {codes.data(), DType::kFloat8E8m0, shape}, {floats.data(), DType::kFloat32, two}});
  EXPECT_EQ(codes, (std::array<uint8_t, 3>{120, 120, 0}));
  EXPECT_EQ(floats, (std::array<float, 2>{0.5, 0.25}));
  EXPECT_TRUE(throws("has no attribute activation",
                     [&] { mxfp8::quantize_norm(wide.spec(), gamma.spec(), {}, {.cast = cast}); }));
}

TEST(TypedEntries, AttentionTakesItsOptions) {
  const std::array<int64_t, 4> q_shape = {1, 1, 1, 8};
  const std::array<int64_t, 4> kv_shape = {1, 1, 4, 8};
  const std::array<int64_t, 3> lse_shape = {1, 1, 1};
  std::array<float, 32> zeros{};
  std::array<float, 32> values{};
  for (size_t key = 0; key < 4; ++key) values.at(8 * key) = static_cast<float>(key);
  std::array<float, 8> out{};
  float lse = 0;
  const Tensor q{zeros.data(), DType::kFloat32, q_shape};
  const Tensor k{zeros.data(), DType::kFloat32, kv_shape};
  const attention::Inputs inputs{.q = q.spec(), .k = k.spec(), .v = k.spec()};
  const attention::Options options{
      .causal = attention::Causal::kBottomRight, .window_left = 1, .layout = attention::Layout::kBhsd};
  attention::forward(inputs, options)
      .run_on_cpu(
          {q, k, {values.data(), k.dtype, kv_shape}, {out.data(), q.dtype, q_shape}, {&lse, q.dtype, lse_shape}});
  EXPECT_FLOAT_EQ(out[0], 2.5);

  const Operation backward = attention::backward(inputs, options, true);
  std::vector<std::string> names;
  for (const Operand& input : backward.inputs()) names.push_back(input.name);
  EXPECT_EQ(join(names), "q, k, v, out, lse, d_out, d_lse");
  EXPECT_EQ(backward.outputs().size(), 3);
}

TEST(TypedEntries, AttentionTakesOffsets) {
  const std::array<int64_t, 3> shape = {4, 1, 1};
  const std::array<int64_t, 2> lse_shape = {1, 4};
  const std::array<int64_t, 1> offsets_shape = {3};
  std::array<float, 4> values = {1, 2, 4, 8};
  std::array<int32_t, 3> starts = {0, 1, 3};
  std::array<float, 4> out{};
  std::array<float, 4> lse{};
  const Tensor x{values.data(), DType::kFloat32, shape};
  const Tensor offsets{starts.data(), DType::kInt32, offsets_shape};
  const attention::Inputs inputs{.q = x.spec(), .k = x.spec(), .v = x.spec(), .q_offsets = offsets.spec()};
  attention::forward(inputs, {.causal = attention::Causal::kTopLeft, .scale = 0})
      .run_on_cpu({x, x, x, offsets, {out.data(), x.dtype, shape}, {lse.data(), x.dtype, lse_shape}});
  EXPECT_EQ(out, (std::array<float, 4>{1, 2, 3, 0}));
  EXPECT_EQ(attention::backward(inputs).outputs().size(), 3);
}

TEST(TypedEntries, AttentionTakesFunctions) {
  const std::array<int64_t, 4> shape = {1, 2, 1, 1};
  const std::array<int64_t, 3> lse_shape = {1, 1, 2};
  const std::array<int64_t, 1> table_shape = {2};
  std::array<float, 2> values = {1, 3};
  std::array<float, 2> logits = {5, 5};
  std::array<float, 2> out{};
  std::array<float, 2> lse{};
  const Tensor x{values.data(), DType::kFloat32, shape};
  const Tensor table{logits.data(), DType::kFloat32, table_shape};
  const attention::Inputs inputs{.q = x.spec(), .k = x.spec(), .v = x.spec(), .score_arrays = {table.spec()}};
  const attention::Options options{
      .score_mod = "v1;array float 1;key;load 0 0", .mask_mod = "v1;query;key;le 1 0", .gradients = 2};
  attention::forward(inputs, options)
      .run_on_cpu({x, x, x, table, {out.data(), x.dtype, shape}, {lse.data(), x.dtype, lse_shape}});
  EXPECT_EQ(out, (std::array<float, 2>{1, 2}));
  EXPECT_EQ(attention::backward(inputs, options).outputs().back().name, "d_score_array0");
  const Operation lists = attention::block_lists({{1, 1, 300, 300, 0}, DType::kInt32}, {}, {options.mask_mod});
  EXPECT_TRUE(lists.outputs().front().spec.size().is(9));
}

TEST(TypedEntries, PagedAttentionTakesItsOptions) {
  const std::array<int64_t, 4> q_shape = {1, 1, 1, 1};
  const std::array<int64_t, 4> pages_shape = {2, 2, 1, 1};
  const std::array<int64_t, 2> table_shape = {1, 2};
  const std::array<int64_t, 1> lengths_shape = {1};
  std::array<float, 4> values = {1, 2, 4, 8};
  std::array<int32_t, 2> page_numbers = {1, 0};
  int32_t length = 3;
  float query = 1;
  float out = 0;
  const Tensor q{&query, DType::kFloat32, q_shape};
  const Tensor pages{values.data(), DType::kFloat32, pages_shape};
  const Tensor table{page_numbers.data(), DType::kInt32, table_shape};
  const Tensor lengths{&length, DType::kInt32, lengths_shape};
  const attention::PagedInputs inputs{q.spec(), pages.spec(), pages.spec(), table.spec(), lengths.spec()};
  attention::paged_forward(inputs, {.window_left = 1, .scale = 0})
      .run_on_cpu({q, pages, pages, table, lengths, {&out, q.dtype, q_shape}});
  EXPECT_FLOAT_EQ(out, 4.5);
  EXPECT_EQ(attention::paged_forward(inputs, {.return_lse = true}).outputs().at(1).name, "lse");
}

TEST(TypedEntries, WritePagesWorksInPlaceOrOnACopy) {
  const std::array<int64_t, 4> pages_shape = {2, 1, 1, 1};
  const std::array<int64_t, 3> rows_shape = {1, 1, 1};
  const std::array<int64_t, 1> slots_shape = {1};
  std::array<float, 2> pool = {1, 2};
  std::array<float, 2> copy = {};
  float value = 7;
  int32_t slot = 1;
  const Tensor pages{pool.data(), DType::kFloat32, pages_shape};
  const Tensor rows{&value, DType::kFloat32, rows_shape};
  const Tensor slots{&slot, DType::kInt32, slots_shape};
  const Operation write = attention::write_pages({pages.spec(), rows.spec(), slots.spec()});
  write.run_on_cpu({pages, rows, slots, {copy.data(), pages.dtype, pages_shape}});
  EXPECT_EQ(pool[1], 2);
  write.run_on_cpu({pages, rows, slots, pages});
  EXPECT_EQ(pool, (std::array<float, 2>{1, 7}));
  EXPECT_EQ(copy, pool);
}

TEST(TypedEntries, ServingOpsGiveTheirOutputs) {
  const Spec latent{{9, 16, 1, 576}, DType::kFloat8E4m3};
  const attention::PagedInputs inputs{.q = {{30, 16, 576}, DType::kBfloat16},
                                      .k_pages = latent,
                                      .page_table = {{2, 4}, DType::kInt32},
                                      .kv_lengths = {{2}, DType::kInt32},
                                      .q_offsets = Spec{{3}, DType::kInt32}};
  EXPECT_TRUE(attention::paged_forward(inputs, {.v_dim = 512}).outputs().at(0).spec.dim(2).is(512));
  const attention::MergeInputs parts{{{2, 30, 16, 512}, DType::kBfloat16}, {{2, 16, 30}, DType::kFloat32}};
  EXPECT_EQ(attention::merge_forward(parts).outputs().at(0).spec.rank(), 3);
  EXPECT_EQ(attention::merge_backward(parts).outputs().at(1).name, "d_lses");
}

TEST(TypedEntries, GatherAttentionTakesItsOptions) {
  const std::array<int64_t, 4> q_shape = {1, 1, 1, 1};
  const std::array<int64_t, 4> k_shape = {1, 4, 1, 1};
  const std::array<int64_t, 3> lse_shape = {1, 1, 1};
  std::array<float, 4> values = {1, 2, 4, 8};
  int32_t block = 1;
  float query = 1;
  float out = 0;
  float lse = 0;
  float weight = 0;
  const Tensor q{&query, DType::kFloat32, q_shape};
  const Tensor k{values.data(), DType::kFloat32, k_shape};
  const Tensor indices{&block, DType::kInt32, q_shape};
  const Tensor saved{&lse, DType::kFloat32, lse_shape};
  const attention::GatherInputs inputs{.q = q.spec(), .k = k.spec(), .indices = indices.spec()};
  const attention::GatherOptions options{.block_size = 2, .v_dim = 1, .scale = 0};
  attention::gather_forward(inputs, options).run_on_cpu({q, k, indices, {&out, q.dtype, q_shape}, saved});
  EXPECT_FLOAT_EQ(out, 6);
  attention::gather_weights(inputs, options).run_on_cpu({q, k, indices, saved, {&weight, q.dtype, lse_shape}});
  EXPECT_FLOAT_EQ(weight, 1);
  EXPECT_EQ(attention::gather_backward(inputs, options).outputs().size(), 2);
}

TEST(TypedEntries, PlanForTheirDeviceUnderThePolicy) {
  constexpr int kAmpere = 2;
  const Operation quantize = mxfp8::quantize({{64, 64}, DType::kBfloat16});
  {
    const ScopedVariable policy("CUBIND_ON_FALLBACK", "error");
    EXPECT_TRUE(throws<FallbackError>("sm_80", [&] { static_cast<void>(quantize.plan(kAmpere)); }));
  }
  EXPECT_TRUE(throws<Unsupported>("sm_80", [] {
    static_cast<void>(mxfp8::quantize({{64}, DType::kBfloat16}, {.backend = {"tuned"}}).plan(kAmpere));
  }));
  const ScopedVariable policy("CUBIND_ON_FALLBACK", "ignore");
  const Executable executable(quantize.plan(kAmpere));
  take_work();
  executable.launch(kAmpere, nullptr,
                    {DeviceArray(quantize.inputs()[0].spec, kAmpere), DeviceArray(quantize.outputs()[0].spec, kAmpere),
                     DeviceArray(quantize.outputs()[1].spec, kAmpere)});
  EXPECT_EQ(take_work().at(0).device, kAmpere);
}

TEST(FirstPlan, FollowsThePolicy) {
  const std::vector<PlanMaker> makers = {{"fast", []() -> Plan { throw Unsupported("needs luck"); }},
                                         {"sure", [] { return Plan("sure"); }}};
  {
    const ScopedVariable policy("CUBIND_ON_FALLBACK", "error");
    EXPECT_TRUE(throws<FallbackError>("needs luck", [&] { first_plan("lucky", makers); }));
  }
  const ScopedVariable policy("CUBIND_ON_FALLBACK", "warn");
  std::string warning;
  EXPECT_EQ(first_plan("lucky", makers, [&](const std::string& message) { warning = message; }).name(), "sure");
  EXPECT_NE(warning.find("falls back to sure"), std::string::npos);
}

}  // namespace
}  // namespace cubind
