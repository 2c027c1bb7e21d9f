// The C++ that is promised, as a program uses it. It is compiled and never run. Lines may be added, but not changed.
#pragma once

#include <cubind/cubind.h>

#include <iostream>

namespace promised {

using namespace cubind;

template <class... Types>
void use(const Types&...);

inline void errors() {
  const std::runtime_error& base = Error("why");
  use<Error, Error, Error, Error>(InvalidArgument("why"), CompileError("why"), Unsupported("why"),
                                  FallbackError("why"));
  use(base);
}

inline void sizes(int input, int axis) {
  const Expr n = Expr::dim(input, axis);
  use<Expr, Expr, Expr, Expr, Expr, Expr>(Expr::sm_count(), n + 1, n - 1, n * 2, n / 2, n % 2);
  use<Expr, Expr, Expr, Expr, Expr>(ceil_div(n, 2), round_up(n, 2), min(n, 2), max(n, 2), select(n < 2, n, 2));
  const Condition condition = ((n == 1) & (n != 2)) | ((!(n < 3)) & (n <= 4) & (n > 5) & (n >= 6));
  use<std::optional<int64_t>, bool, bool>(n.known(), condition.surely(), condition.surely_not());
  std::cout << n;
}

inline void arrays(void* data, std::span<const int64_t> shape, std::span<std::byte> host, int device) {
  using enum DType;
  use(kBool, kInt8, kUint8, kInt16, kUint16, kInt32, kUint32, kInt64, kUint64, kFloat16, kBfloat16, kFloat32, kFloat64,
      kComplex64, kComplex128, kFloat8E4m3, kFloat8E5m2, kFloat8E8m0);
  const Spec spec{.shape = {4, 64}, .dtype = kFloat32};
  use<int, Expr, Expr, Expr>(spec.rank(), spec.dim(-1), spec.size(), spec.bytes());
  use<Spec>(Tensor{.data = data, .dtype = kFloat32, .shape = shape}.spec());
  std::cout << spec << spec.dtype;

  const DeviceArray array(spec, device);
  use<void*, int, DType, int64_t>(array.data(), array.device(), array.dtype(), array.bytes());
  use<std::vector<int64_t>, Tensor>(array.shape(), DeviceArray(spec));
  array.upload(host);
  array.download(host);
  free_dropped_memory();
}

inline void devices(int device, Stream stream) {
  const auto& gpu = device_info(device);
  use<std::string, Arch, int, int64_t>(gpu.name, gpu.arch, gpu.sm_count, gpu.smem_bytes);
  use<int, std::string, bool>(gpu.arch.sm, gpu.arch.name(), gpu.arch == Arch::parse("sm_90a"));
  use<std::optional<std::string>>(why_no_gpu());
  synchronize(device);
  synchronize(device, stream);
}

inline void emulation(const Plan& plan, std::span<const Tensor> tensors, const KernelFault& fault) {
  const Emulation emulation{
      .arch = Arch::parse("sm_90a"), .seed = 0, .check_races = true, .max_instructions = 1, .sm_count = 1};
  const EmulationScope scope(emulation);
  const EmulatedPlan emulated(plan, emulation);
  emulated.run(tensors);
  emulated.run({tensors[0], tensors[1]});
  use<Arch, std::vector<Spec>>(emulation.gpu().arch, emulated.output_specs(tensors));
  use<Error, std::string, bool>(fault, fault.buffer, fault.kind == KernelFault::Kind::kRace);
}

inline void kernels(const std::filesystem::path& path, const std::string& text, Arch arch) {
  const Source source{.text = text,
                      .file = "scale.cu",
                      .first_line = 1,
                      .include_dirs = {path},
                      .defines = {{"TILE", "128"}},
                      .options = {"--use_fast_math"}};
  use(Module::from_file(path), Module::from_file(path, source), Module::from_ptx(text), Module::from_cubin(text));
  const Binary binary = Module(source).compile("scale<float>", arch);
  use<std::string, std::string, std::string>(binary.ptx(), binary.cubin(), binary.sass());
  use<std::string, std::string>(binary.ir(), binary.log());
  const auto needs = binary.resources();
  use(needs.registers, needs.smem_bytes, needs.stack_bytes, needs.spill_store_bytes, needs.spill_load_bytes);
}

inline void plans(const Binary& binary, const Spec& spec, const std::filesystem::path& path) {
  Plan plan("name");
  const Buffer& x = plan.add_input("x", spec);
  const Buffer& out = plan.add_output("out", spec);
  const Buffer& in_place = plan.add_output("in_place", spec, x.index);
  const Buffer& scratch = plan.add_scratch("scratch", spec);
  use<Spec, std::string, std::string>(x, x.name, plan.name());
  plan.require(x.size() % 4 == 0, "message");
  plan.require_aligned(x, 16);
  plan.fill(out, 0.5);
  plan.copy(scratch, in_place);
  const TensorMap map{.base = pointer_to(x),
                      .shape = x.shape,
                      .strides_bytes = {256},
                      .box = {8, 32},
                      .swizzle_bytes = 128,
                      .l2_promotion_bytes = 128,
                      .fill_nan = false};
  const Struct fields{{out, Scalar{.dtype = DType::kInt64, .value = x.size()}}};
  plan.launch(Launch{.kernel = binary.kernel(),
                     .grid = {.x = 2, .y = 1, .z = 1},
                     .block = {256},
                     .cluster = {2},
                     .smem_bytes = 0,
                     .programmatic = false,
                     .args = {x, pointer_to(x, 4), nullptr, x.size(), 1, 2.0, map, fields}});
  std::cout << plan;

  save_plan(plan, path);
  use<Plan, Plan>(load_plan(path), Plan::deserialize(plan.serialize()));
  use<Plan>(first_plan("name", {{"first", [&] { return plan; }}}));
  use<Plan>(first_plan("name", {}, [](const std::string& warning) { use(warning); }));
}

inline void running(const Plan& plan, int device, Stream stream, std::span<const Tensor> tensors, Tensor x) {
  const Executable executable(plan);
  executable.prepare(device);
  use<Plan, std::vector<Spec>>(executable.plan(), executable.output_specs(device, tensors));
  use<std::vector<int64_t>>(executable.scratch_bytes(device, tensors));
  use<bool, bool>(executable.launch(device, stream, tensors), executable.launch(device, stream, {x, x}));
}

inline void operations(const Operation& operation, int device, std::span<const Tensor> tensors, Tensor x) {
  use(BackendOptions{.name = "tuned", .config = {{"knob", 1}}});
  use<std::string, Spec, size_t>(operation.inputs()[0].name, operation.outputs()[0].spec, operation.inputs().size());
  use<Plan, Plan>(operation.plan(), operation.plan(device, [](const std::string& warning) { use(warning); }));
  operation.run_on_cpu(tensors);
  operation.run_on_cpu({x, x});
}

inline void mxfp8_ops(const Spec& x, const BackendOptions& backend) {
  using namespace mxfp8;
  use(Direction::kRowwise, Direction::kColwise, Direction::kBoth, mxfp8::Format::kE4m3, mxfp8::Format::kE5m2);
  use(ScaleLayout::kPlain, ScaleLayout::kPadded, ScaleLayout::kSwizzled, Rounding::kRceil, Rounding::kFloor);
  use(Activation::kNone, Activation::kGelu, Activation::kSilu, Activation::kRelu, Activation::kQuickGelu,
      Activation::kSquaredRelu, NormKind::kRms, NormKind::kLayer);
  const QuantizeOptions cast{.direction = {},
                             .format = {},
                             .block_2d = false,
                             .scale_layout = {},
                             .rounding = {},
                             .activation = {},
                             .gated = false,
                             .group_sizes = x,
                             .backend = backend};
  const GradientOptions gradient{.cast = cast, .return_dbias = false};
  const NormOptions norm{.cast = cast, .kind = {}, .epsilon = 1e-6, .return_stats = false};
  const DequantizeOptions wide{.direction = {}, .scale_layout = {}, .dtype = {}, .group_sizes = x, .backend = backend};
  const QuantizedSpec q{.data = x, .scales = x, .direction = {}, .scale_layout = {}};
  use<Operation, Operation>(quantize(x), quantize(x, cast));
  use<Operation, Operation>(quantize_gradient(x, std::nullopt), quantize_gradient(x, x, gradient));
  use<Operation, Operation>(quantize_norm(x, x, std::nullopt), quantize_norm(x, x, x, norm));
  use<Operation, Operation>(dequantize(x, x), dequantize(x, x, wide));
  use<Operation, Operation>(matmul(q, q), matmul(q, q, MatmulOptions{.dtype = {}, .backend = backend}));
  use<Operation, Operation>(mla_q_projection(x, x, x, x), mla_q_projection(x, q, x, x, MlaOptions{.backend = backend}));
}

inline void attention_ops(const Spec& x, const BackendOptions& backend, bool has_d_lse) {
  using namespace attention;
  use(Causal::kNone, Causal::kTopLeft, Causal::kBottomRight, Layout::kBshd, Layout::kBhsd);
  use(Align::kNone, Align::kTopLeft, Align::kBottomRight, Options{.align = Align::kTopLeft});
  const Inputs inputs{.q = x,
                      .k = x,
                      .v = x,
                      .sinks = x,
                      .indices = x,
                      .counts = x,
                      .kv_block_sizes = x,
                      .kv_lengths = x,
                      .q_segment_ids = x,
                      .kv_segment_ids = x};
  const Options options{.block_size = 128,
                        .causal = {},
                        .window_left = 1,
                        .window_right = 1,
                        .scale = 1.0,
                        .softcap = 1.0,
                        .layout = {},
                        .deterministic = false,
                        .backend = backend};
  use<Operation, Operation>(forward(inputs), forward(inputs, options));
  use<Operation, Operation>(backward(inputs), backward(inputs, options, has_d_lse));

  use(Inputs{.q = x, .k = x, .v = x, .bias = x, .seed = x, .whole_blocks = x, .score_arrays = {x}, .mask_arrays = {x}},
      Inputs{.q = x, .k = x, .v = x, .q_offsets = x, .kv_offsets = x},
      Options{.score_mod = "", .mask_mod = "", .dropout = 0.5, .gradients = 1, .return_max_logit = true});
  use<Operation>(
      block_lists(x, {x}, ListOptions{.mask_mod = "", .block_size = 64, .max_count = 1, .backend = backend}));

  const PagedInputs paged{.q = x,
                          .k_pages = x,
                          .v_pages = x,
                          .page_table = x,
                          .kv_lengths = x,
                          .sinks = x,
                          .indices = x,
                          .counts = x,
                          .kv_block_sizes = x};
  const PagedOptions paged_options{
      .block_size = 128, .window_left = 1, .scale = 1.0, .softcap = 1.0, .return_lse = false, .backend = backend};
  use<Operation, Operation>(paged_forward(paged), paged_forward(paged, paged_options));
  use(PagedInputs{.q_offsets = x, .k_scales = x, .v_scales = x}, PagedOptions{.v_dim = 1});
  const WritePagesInputs written{.pages = x, .rows = x, .slots = x, .scales = x};
  use<Operation, Operation>(write_pages(written), write_pages(written, backend));
  const MergeInputs parts{.outs = x, .lses = x};
  const MergeOptions merging{.heads_first = true, .backend = backend};
  use<Operation, Operation>(merge_forward(parts), merge_forward(parts, merging));
  use<Operation, Operation>(merge_backward(parts), merge_backward(parts, merging));
}

inline void gathered_ops(const Spec& x, const BackendOptions& backend, bool has_d_lse) {
  using namespace attention;
  using Causal = GatherOptions::Causal;
  use(Causal::kNone, Causal::kTopLeft, Causal::kBottomRight);
  const GatherInputs inputs{.q = x, .k = x, .v = x, .indices = x, .counts = x, .sinks = x};
  const GatherOptions options{.block_size = 1, .v_dim = 1, .causal = {}, .scale = 1.0, .backend = backend};
  use<Operation, Operation>(gather_forward(inputs), gather_forward(inputs, options));
  use<Operation, Operation>(gather_backward(inputs), gather_backward(inputs, options, has_d_lse));
  use<Operation, Operation>(gather_weights(inputs), gather_weights(inputs, options));
  const IndexTopKInputs ranked{.q = x, .k = x, .weights = x, .starts = x, .ends = x};
  use<Operation, Operation>(index_top_k(ranked, 1), index_top_k(ranked, 1, backend));
  const IndexScoresInputs scored{.q = x, .k = x, .weights = x, .indices = x};
  use<Operation, Operation>(index_scores(scored), index_scores(scored, backend));
  use<Operation, Operation>(index_scores_backward(scored), index_scores_backward(scored, backend));
}

inline void fp8_ops(const Spec& x, const BackendOptions& backend) {
  using namespace fp8;
  use(Direction::kRowwise, Direction::kTransposed, Direction::kBoth, Rounding::kRceil, Rounding::kNone);
  use(Activation::kSilu, NormKind::kRms);
  const QuantizeOptions cast{
      .direction = {}, .block_2d = false, .rounding = {}, .activation = {}, .gated = false, .backend = backend};
  const GradientOptions gradient{.cast = cast, .return_dbias = false};
  const NormOptions norm{.cast = cast, .kind = {}, .epsilon = 1e-6, .return_stats = false};
  const DequantizeOptions wide{.block_2d = false, .dtype = {}, .backend = backend};
  const QuantizedSpec q{.data = x, .scales = x, .block_2d = false};
  use<Operation, Operation>(quantize(x), quantize(x, cast));
  use<Operation, Operation>(quantize_gradient(x, std::nullopt), quantize_gradient(x, x, gradient));
  use<Operation, Operation>(quantize_norm(x, x, std::nullopt), quantize_norm(x, x, x, norm));
  use<Operation, Operation>(dequantize(x, x), dequantize(x, x, wide));
  use<Operation, Operation>(transpose(x, x), transpose(x, x, backend));
  use<Operation, Operation>(matmul(q, q), matmul(q, q, MatmulOptions{.dtype = {}, .backend = backend}));
  const ConversionOptions converted{.block_2d = false, .scale_layout = {}, .backend = backend};
  use<Operation, Operation>(to_mxfp8(x, x), to_mxfp8(x, x, converted));
  use<Operation, Operation>(from_mxfp8(x, x), from_mxfp8(x, x, converted));
}

inline void grouped_ops(const Spec& x, const BackendOptions& backend) {
  using namespace grouped;
  const Weights w{.data = x, .scales = x};
  const MoeOperands operands{.x = x, .w_in = w, .w_out = w, .experts = x, .weights = x};
  const auto activation = mxfp8::Activation::kGelu;
  use<Operation, Operation>(matmul(x, w, x), matmul(x, w, x, MatmulOptions{.transposed = true, .backend = backend}));
  use<Operation, Operation>(outer(x, x, x),
                            outer(x, x, x, OuterOptions{.dtype = x.dtype, .fp8 = true, .backend = backend}));
  use<Operation, Operation>(
      moe(operands), moe(operands, MoeOptions{.activation = activation, .return_hidden = true, .backend = backend}));
  use<Operation, Operation>(
      moe_backward(operands, x),
      moe_backward(
          operands, x,
          MoeBackwardOptions{.activation = activation, .d_w_in = x.dtype, .d_w_out = x.dtype, .backend = backend}));
}

}  // namespace promised
