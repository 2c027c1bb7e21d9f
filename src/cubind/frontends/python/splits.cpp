// The independent dimensions of a call: users' signatures, and the form in which XLA can shard it.
#include "cubind/dispatch/op_signature.h"
#include "cubind/dispatch/partition.h"
#include "cubind/frontends/python/casters.h"

namespace cubind::python {
namespace {

void bind_signature(nb::module_& module) {
  nb::class_<OpSignature>(module, "OpSignature")
      .def(nb::init<std::string, std::string>())
      .def_prop_ro("is_batched", &OpSignature::is_batched)
      .def_prop_ro("has_sums", &OpSignature::has_sums)
      .def_prop_ro("counts", &OpSignature::counts)
      .def("select", &OpSignature::select)
      .def_prop_ro("shared_inputs", &OpSignature::shared_inputs)
      .def("check", [](const OpSignature& self, const Iterable<Operand>& inputs, const Iterable<Operand>& outputs,
                       Plan& plan) { self.check(to_operands(inputs), to_operands(outputs), plan.guards()); })
      .def("splits",
           [](const OpSignature& self, const Iterable<Operand>& inputs) { return self.splits(to_operands(inputs)); });
}

void bind_partition(nb::module_& module) {
  using Arrangement = Partition::Arrangement;
  nb::class_<Arrangement>(module, "Arrangement")
      .def_ro("shape", &Arrangement::shape)
      .def_ro("order", &Arrangement::order)
      .def_ro("copies", &Arrangement::copies);
  nb::class_<Partition>(module, "Partition")
      .def_static(
          "make",
          [](const Iterable<Spec>& pairs, int input_count, const std::vector<Split>& splits, int64_t device_count) {
            std::vector<Spec> operands;
            for (const nb::handle pair : pairs) operands.push_back(to_spec(pair));
            return Partition::make(operands, input_count, splits, device_count);
          })
      .def_prop_ro("leading_rank", &Partition::leading_rank)
      .def_prop_ro("guide", &Partition::guide)
      .def("arrangements", &Partition::arrangements)
      .def("shard_inputs", &Partition::shard_inputs)
      .def("add_scratch", &Partition::add_scratch)
      .def("serialize", [](const Partition& self) { return to_bytes(self.serialize()); });
}

}  // namespace

void bind_splits(nb::module_& module) {
  nb::class_<Split>(module, "Split")
      .def_prop_ro("parts", [](const Split& self) { return self.parts.known(); })
      .def_prop_ro("axes", [](const Split& self) {
        std::vector<std::optional<int>> axes;
        axes.reserve(self.axes.size());
        for (const int axis : self.axes) axes.push_back(axis == kShared ? std::nullopt : std::optional(axis));
        return axes;
      });
  bind_signature(module);
  bind_partition(module);
}

}  // namespace cubind::python
