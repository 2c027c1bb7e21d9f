// What cb.check needs of the core: device memory, a launch on it, the comparison, and the files of a source.
#include <bit>

#include "cubind/dispatch/op.h"
#include "cubind/driver/memory.h"
#include "cubind/frontends/python/casters.h"
#include "cubind/jit/compiler.h"
#include "cubind/jit/includes.h"
#include "cubind/runtime/executable.h"
#include "cubind/tools/mismatch.h"
#include "cubind/tools/surroundings.h"

namespace cubind::python {
namespace {

/// Every buffer of a Plan whose inputs have known sizes, as the Plan's name, role and spec for it.
auto buffers_of(const Plan& plan, int sm_count) {
  constexpr std::array<const char*, 3> kRoles = {"input", "output", "scratch"};
  std::vector<std::vector<int64_t>> shapes;
  std::vector<std::tuple<nb::str, const char*, Spec>> buffers;
  for (const Buffer& buffer : plan.buffers()) {
    const std::vector<std::span<const int64_t>> earlier(shapes.begin(), shapes.end());
    const Bindings bindings{.shapes = earlier, .sm_count = sm_count};
    std::vector<int64_t> shape;
    for (const Expr& dim : buffer.shape) shape.push_back(dim.evaluate(bindings));
    const Spec spec{.shape = {shape.begin(), shape.end()}, .dtype = buffer.dtype};
    buffers.emplace_back(to_text(buffer.name), kRoles.at(static_cast<size_t>(buffer.role)), spec);
    shapes.push_back(std::move(shape));
  }
  return buffers;
}

/// `ratios` has the address of a float32 array of zeros for each output.
void measure_errors(const std::optional<Call>& call, AddressedTensors::Triples results,
                    AddressedTensors::Triples references, const std::vector<uintptr_t>& ratios,
                    std::optional<double> relative, std::optional<double> absolute, double floor) {
  const AddressedTensors got(std::move(results));
  const AddressedTensors expected(std::move(references));
  std::vector<Compared> outputs;
  for (const Tolerance& allowed : checking_tolerances(call, got.tensors(), relative, absolute, floor)) {
    const size_t at = outputs.size();
    outputs.push_back({got.tensors()[at], expected.tensors().at(at), allowed, std::bit_cast<float*>(ratios.at(at))});
  }
  find_mismatches(outputs);
}

}  // namespace

std::vector<Tensor> AddressedTensors::tensors() const {
  std::vector<Tensor> all;
  all.reserve(triples_.size());
  for (const auto& [address, shape, dtype] : triples_)
    all.push_back({std::bit_cast<void*>(address), parse_dtype(dtype), shape});
  return all;
}

void bind_check(nb::module_& module) {
  nb::class_<DeviceMemory>(module, "DeviceMemory")
      .def(nb::init<int, int64_t>())
      .def_prop_ro("address", [](const DeviceMemory& self) { return std::bit_cast<uintptr_t>(self.data()); });
  for (const auto& [name, copy] : {std::pair("copy_to_device", &copy_to_device), {"copy_to_host", &copy_to_host}}) {
    module.def(name, [copy = copy](int device, uintptr_t to, uintptr_t from, int64_t bytes) {
      without_gil([&] { copy(device, std::bit_cast<void*>(to), std::bit_cast<void*>(from), bytes); });
    });
  }
  module.def("op_names", op_names);
  module.def("buffers_of", buffers_of);
  module.def("inputs_of", [](const Call& call) { return call.inputs; });
  nb::enum_<CardState>(module, "CardState")
      .value("HOT_L2", CardState::kHotL2)
      .value("COLD_L2", CardState::kColdL2)
      .value("BUSY", CardState::kBusy)
      .value("FEW_SMS", CardState::kFewSms);
  nb::class_<Surroundings>(module, "Surroundings")
      .def(nb::init<const Plan&, int>())
      .def(
          "launch_and_wait",
          [](const Surroundings& self, AddressedTensors::Triples triples, CardState state) {
            self.launch_and_wait(AddressedTensors(std::move(triples)).tensors(), state);
          },
          Unlocked());
  module.def("measure_errors", measure_errors, Unlocked());
  module.def("rounding_error_of", [](std::string_view dtype) { return rounding_error_of(parse_dtype(dtype)); });
  module.def("own_headers", [](const nb::bytes& text, std::vector<std::filesystem::path> include_dirs) {
    const Source source{.text = std::string(view_of(text)), .include_dirs = std::move(include_dirs)};
    return scan_includes(checked_source(source)).own_files;
  });
}

}  // namespace cubind::python
