// The emulator's setting, and Plans that run in it.
#include <bit>

#include "cubind/frontends/python/casters.h"
#include "cubind/frontends/python/dlpack.h"
#include "cubind/runtime/emulated_plan.h"

namespace cubind::python {
namespace {

using Triples = AddressedTensors::Triples;

/// The capsule must outlive the use of the address. Nothing if its memory is not dense, or its dtype is unknown.
std::optional<Triples::value_type> addressed(Unconverted<nb::any> capsule) {
  const auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName));
  if (managed == nullptr) throw nb::python_error();
  const DLTensor& view = managed->dl_tensor;
  const auto dtype = dlpack::to_dtype(view.dtype);
  if (!dtype || !dlpack::is_dense(view)) return std::nullopt;
  const auto shape = dlpack::shape_of(view);
  return Triples::value_type(std::bit_cast<uintptr_t>(dlpack::data_of(view)), std::vector(shape.begin(), shape.end()),
                             name_of(*dtype));
}

/// Python ends a scope when it says so, and not when it collects the object.
struct OpenScope {
  std::unique_ptr<EmulationScope> scope;
};

}  // namespace

void bind_emulation(nb::module_& module) {
  nb::class_<Emulation>(module, "Emulation")
      .def_static("parse", &Emulation::parse)
      .def_static("current", emulation_setting)
      .def("__str__", &Emulation::text)
      .def_ro("seed", &Emulation::seed)
      .def_ro("max_instructions", &Emulation::max_instructions)
      .def_prop_ro("arch", [](const Emulation& self) { return self.arch.name(); })
      .def_prop_ro("sm_count", [](const Emulation& self) { return self.sm_count.value_or(self.gpu().sm_count); });
  nb::class_<OpenScope>(module, "EmulationScope")
      .def_static(
          "open",
          [](const std::optional<Emulation>& emulation) {
            return OpenScope{std::make_unique<EmulationScope>(emulation)};
          },
          nb::arg().none())
      .def("close", [](OpenScope& self) { self.scope.reset(); });
  nb::class_<EmulatedPlan>(module, "EmulatedPlan")
      .def(nb::init<Plan, const Emulation&>(), Unlocked())
      .def("output_specs",
           [](const EmulatedPlan& self, Triples inputs) {
             return self.output_specs(AddressedTensors(std::move(inputs)).tensors());
           })
      .def(
          "run", [](const EmulatedPlan& self, Triples all) { self.run(AddressedTensors(std::move(all)).tensors()); },
          Unlocked())
      // By the name that a Call has for it.
      .def(
          "run_on_cpu",
          [](const EmulatedPlan& self, Triples all) {
            self.run_into_fresh_outputs(AddressedTensors(std::move(all)).tensors());
          },
          Unlocked());
  module.def("addressed", addressed);
}

}  // namespace cubind::python
