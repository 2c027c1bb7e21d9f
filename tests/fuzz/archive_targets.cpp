#include <algorithm>
#include <cstdlib>

#include "cubind/base/files.h"
#include "cubind/base/hash.h"
#include "cubind/dispatch/partition.h"
#include "cubind/jit/cache_folder.h"
#include "cubind/runtime/schedule.h"
#include "sample_calls.h"
#include "targets.h"

namespace cubind::fuzz {
namespace {

std::string with_checksum(std::string_view body) { return std::string(body) + digest_of(body); }

std::string without_checksum(const std::string& bytes) { return bytes.substr(0, bytes.size() - kDigestBytes); }

std::vector<std::string> plan_seeds() {
  std::vector<std::string> seeds;
  for (const Expr& rows : {Expr::dim(0, 0), Expr(6)}) {
    Plan plan("p");
    const Buffer& x = plan.add_input("x", {{rows, 64}});
    const Buffer& out = plan.add_output("o", x, x.index);
    const Buffer& scratch = plan.add_scratch("s", x);
    plan.require(rows % 2 == 0, "m", {{"r", rows}});
    plan.fill(scratch, -1.5);
    plan.copy(out, scratch);
    const Kernel kernel{.name = "k",
                        .image = Image::make(Image::Kind::kPtx, {.sm = 75}, "code"),
                        .parameters = {{.size_bytes = 128}, {.size_bytes = 24}, {.size_bytes = 8}}};
    const TensorMap map{.base = pointer_to(x), .shape = x.shape, .box = {2, 32}, .swizzle_bytes = 128};
    plan.launch({.kernel = kernel,
                 .grid = {min(rows, Expr::sm_count()), 3},
                 .cluster = {2},
                 .smem_bytes = ceil_div(rows, 4),
                 .args = {map, Struct{{f32(0.5), pointer_to(scratch, 4), i32(rows)}}, nullptr}});
    plan.add_step(
        HostCallStep{"h", Image::make(Image::Kind::kHostLibrary, {.sm = 90}, "lib"), {pointer_to(out), rows}});
    // Without the guards that the steps have added, a mutation is far more likely to hit a step.
    seeds.push_back(without_checksum(plan.serialize()));
    plan.guards() = Guards("p");
    seeds.push_back(without_checksum(plan.serialize()));
    // These two need version 3.
    plan.add_step(HostCallStep{"f", Image::make(Image::Kind::kHostLibrary, {.sm = 90}, "lib"), {pointer_to(out), 0.5}});
    plan.call({.name = "l",
               .image = Image::make(Image::Kind::kLauncher, {.sm = 90}, "so"),
               .parameters = {{.size_bytes = 8}, {.size_bytes = 8}}},
              {pointer_to(out, 4), Struct{{f32(0.5), i32(rows)}}});
    seeds.push_back(without_checksum(plan.serialize()));
  }
  return seeds;
}

/// What a launch does before it needs the driver.
bool can_schedule(const Plan& plan) {
  std::vector<StepCode> functions;
  for (const Step& step : plan.steps()) {
    functions.push_back(std::holds_alternative<HostCallStep>(step) ? StepCode(std::in_place_index<1>) : StepCode());
  }
  const std::array<int64_t, 2> shape = {6, 64};
  const std::vector<std::span<const int64_t>> shapes(plan.buffers().size(), shape);
  const std::vector<Tensor> tensors(shapes.size(), {reinterpret_cast<void*>(4096), DType::kFloat32, shape});
  try {
    Schedule(plan, DeviceInfo::typical(Arch::of_card(90)), {shapes, 132}, functions).check(tensors);
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool fuzz_plan(std::string_view input) {
  const auto plan = unless_refused([&] { return Plan::deserialize(with_checksum(input)); });
  if (!plan) return false;
  const std::string bytes = plan->serialize();
  const Plan again = Plan::deserialize(bytes);
  ensure(again.serialize() == bytes);
  return can_schedule(*plan) && !concat(*plan).empty();
}

/// A stored call has no specs, so its first byte says which sample's it gets.
std::vector<std::string> call_seeds() {
  std::vector<std::string> seeds;
  for (const Call& call : sample_calls()) {
    seeds.push_back(static_cast<char>(seeds.size()) + without_checksum(call.serialize()));
  }
  return seeds;
}

bool fuzz_call(std::string_view input) {
  static const std::vector<Call> samples = sample_calls();
  if (input.empty()) return false;
  auto call = unless_refused([&] { return Call::deserialize(with_checksum(input.substr(1))); });
  if (!call) return false;
  ensure(Call::deserialize(call->serialize()).serialize() == call->serialize());
  const std::vector<Operand>& operands = samples[static_cast<uint8_t>(input[0]) % samples.size()].inputs;
  for (size_t at = 0; at < call->inputs.size(); ++at) call->inputs[at].spec = operands[at % operands.size()].spec;
  return unless_refused([&] { return outputs_on_cpu(*call, 0); }).has_value();
}

std::vector<std::string> partition_seeds() {
  const Spec x{{6, 7, 8}};
  const auto partition = Partition::make({Spec{{5}}, x, x}, 2, {{.parts = 4, .axes = {kShared, 2, 2}}}, 8);
  return {without_checksum(partition.value().serialize())};
}

bool fuzz_partition(std::string_view input) {
  const auto partition = unless_refused([&] { return Partition::deserialize(with_checksum(input)); });
  if (!partition) return false;
  ensure(Partition::deserialize(partition->serialize()).serialize() == partition->serialize());
  const std::array<int64_t, 5> shard = {2, 1, 6, 7, 2};
  const std::array<int64_t, 1> flat = {5};
  std::array<Tensor, 3> tensors = {{{.shape = shard}, {.shape = flat}, {.shape = shard}}};
  std::vector<std::vector<int64_t>> shapes;
  return unless_refused([&] {
           partition->restore(tensors, 2, shapes);
           return true;
         })
      .has_value();
}

/// A cache with one entry, which is removed when the program ends.
struct ScratchCache {
  ScratchCache() { ensure(mkdtemp(root.data()) != nullptr); }
  ~ScratchCache() {
    std::error_code ignored;
    std::filesystem::remove_all(root, ignored);
  }

  std::string root = std::filesystem::temp_directory_path() / "cubind-fuzz-XXXXXX";
  const std::string key = digest_of("key");
};

std::vector<std::string> cache_entry_seeds() {
  const ScratchCache cache;
  const CacheFolder folder(cache.root);
  folder.store(cache.key, {.log = "log", .ptx = "ptx", .cubin = "cubin", .lowered_names = {"a", "b"}}, {});
  return {without_checksum(read_file(folder.files().at(0).path, 1000))};
}

bool fuzz_cache_entry(std::string_view input) {
  static const ScratchCache cache;
  static const CacheFolder folder(cache.root);
  static const CacheFile file = [] {
    folder.store(cache.key, {}, {});
    return folder.files().at(0);
  }();
  write_file(file.path, with_checksum(input));
  std::filesystem::permissions(file.path, std::filesystem::perms::owner_all);
  const bool loaded = folder.load(cache.key).has_value();
  ensure(loaded == CacheFolder::contents(file).why_ignored.empty());
  return loaded;
}

}  // namespace

std::vector<Target> archive_targets() {
  return {{"plan", plan_seeds, fuzz_plan},
          {"cpu_call", call_seeds, fuzz_call},
          {"partition", partition_seeds, fuzz_partition},
          {"cache_entry", cache_entry_seeds, fuzz_cache_entry}};
}

}  // namespace cubind::fuzz
