// Library ops, the fallback loop and the settings.
#include "cubind/dispatch/dispatch.h"

#include "cubind/dispatch/gradient.h"
#include "cubind/dispatch/plan_family.h"
#include "cubind/driver/device.h"
#include "cubind/frontends/python/casters.h"

namespace cubind::python {
namespace {

/// A conversion does not know whose value it has, so its error gets `what` in front.
template <class Convert>
auto about(std::string_view what, const Convert& convert) {
  try {
    return convert();
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(what, ": ", error.what());
  }
}

Attribute to_attribute(nb::handle value, const std::string& what) {
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (nb::isinstance<nb::str>(value)) return nb::cast<std::string>(value);
  if (const auto integer = about(what, [&] { return try_expr(value); })) return integer->evaluate({});
  throw InvalidArgument(what, " is ", nb::repr(value).c_str(), "; pass a plain number, bool or string");
}

Call to_call(std::string op, const Iterable<Operand>& inputs, const Namespace& attributes, const Namespace& config,
             Unconverted<nb::str> backend, int mapped_rank) {
  Call call{.op = std::move(op), .backend = nb::str(backend).c_str()};
  call.inputs = about(call.op, [&] { return to_operands(inputs); });
  call.mapped_rank = mapped_rank;
  for (const auto [key, value] : attributes) {
    const std::string name = nb::str(key).c_str();
    call.attributes[name] = to_attribute(value, concat(call.op, ": ", name));
  }
  for (const auto [key, value] : config) {
    const std::string name = nb::str(key).c_str();
    const auto integer = about(concat(call.op, ": ", name), [knob = value] { return try_expr(knob); });
    if (!integer) {
      throw InvalidArgument(call.op, ": config sets ", name, " to ", nb::repr(value).c_str(), "; pass an integer");
    }
    call.config[name] = integer->evaluate({});
  }
  return call;
}

using KnobDict = nb::typed<nb::dict, nb::str, KnobValues::mapped_type>;
using PlanFunction = nb::typed<nb::callable, std::optional<Plan>()>;

/// A plan function declines by raising cubind.Unsupported.
Candidate to_candidate(nb::handle pair, const DeviceInfo& gpu) {
  return {nb::cast<std::string>(pair[0]), [make_plan = nb::object(pair[1]), &gpu] {
            try {
              auto plan = nb::cast<std::optional<Plan>>(make_plan());
              if (plan) plan->check_fits(gpu);
              return plan;
            } catch (const nb::python_error& error) {
              if (!error.matches(nb::module_::import_("cubind._base.errors").attr("Unsupported"))) throw;
              throw Unsupported(nb::str(error.value()).c_str());
            }
          }};
}

void bind_settings(nb::module_& module) {
  nb::class_<DeviceInfo>(module, "DeviceInfo")
      .def_ro("name", &DeviceInfo::name)
      .def_prop_ro("arch", [](const DeviceInfo& self) { return self.arch.name(); })
      .def_prop_ro("is_emulated", [](const DeviceInfo& self) { return self.arch.is_emulated; })
      .def_ro("sm_count", &DeviceInfo::sm_count)
      .def_ro("smem_bytes", &DeviceInfo::smem_bytes);
  nb::class_<PlanSettings>(module, "PlanSettings")
      .def_static("from_environment", &PlanSettings::from_environment)
      .def("target", planning_target)
      .def("for_emulator", &PlanSettings::for_emulator)
      .def_prop_ro("emulation", [](const PlanSettings& self) { return self.emulation; })
      .def(
          "with_emulation",
          [](PlanSettings self, const std::optional<Emulation>& emulation) {
            self.emulation = emulation;
            return self;
          },
          nb::arg().none())
      .def_prop_ro("arch", [](const PlanSettings& self) { return self.arch ? self.arch->name() : ""; })
      .def_ro("backend", &PlanSettings::backend)
      .def_ro("use_tunings", &PlanSettings::use_tunings)
      .def_prop_ro("forbids_fallback",
                   [](const PlanSettings& self) { return self.on_fallback == FallbackPolicy::kError; })
      .def("__repr__", [](const PlanSettings& self) {
        return to_text(concat(self.backend, "/", static_cast<int>(self.on_fallback), "/",
                              self.arch ? self.arch->name() : "", "/", self.use_tunings, "/",
                              self.tuning_dir.value_or("").string(), "/", tuning_epoch(),
                              self.emulation ? "/" + self.emulation->text() : ""));
      });
  module.def("why_no_gpu", why_no_gpu);
}

}  // namespace

void warn_in_python(const std::string& message) {
  with_gil([&] { nb::module_::import_("cubind._base.errors").attr("warn_of_fallback")(to_text(message)); });
}

std::vector<Operand> to_operands(nb::handle pairs) {
  std::vector<Operand> operands;
  for (const nb::handle pair : pairs) {
    const auto name = nb::cast<std::string>(pair[0]);
    operands.push_back({name, about(name, [&] { return to_spec(pair[1]); })});
  }
  return operands;
}

void bind_dispatch(nb::module_& module) {
  bind_settings(module);
  nb::class_<Choice>(module, "Choice")
      .def_ro("backend", &Choice::backend)
      .def_prop_ro("plan", [](const Choice& self) { return self.plan; })
      .def_prop_ro("declined", [](const Choice& self) { return to_texts(self.declined); });

  nb::class_<Call>(module, "Call")
      .def_static("make", to_call)
      .def("infer",
           [](const Call& self) {
             nb::typed<nb::dict, nb::str, Spec> outputs;
             for (const Operand& output : infer_outputs(self)) outputs[output.name.c_str()] = output.spec;
             return outputs;
           })
      // A pickle keeps what the op's declaration reads: the attributes and the names of the inputs.
      .def("__getstate__", [](const Call& self) { return to_bytes(self.serialize()); })
      .def("__setstate__",
           [](Call* self, const nb::bytes& bytes) { new (self) Call(Call::deserialize(view_of(bytes))); })
      .def("splits", splits_of)
      .def("factors", factors_of)
      .def("inputs_taking_strides", inputs_taking_strides)
      .def("gradient",
           [](const Call& self, int cotangents) {
             const Gradient gradient = gradient_of(self, cotangents);
             nb::typed<nb::dict, nb::str, std::vector<int>> parts;
             for (const auto& [input, axes] : gradient.parts) parts[input.c_str()] = axes;
             return std::tuple(gradient.op, gradient.inputs, gradient.results, parts);
           })
      .def("plan",
           [](const Call& self, const PlanSettings& settings) {
             return without_gil([&] { return plan_call(self, settings, warn_in_python); });
           })
      .def("explain",
           [](const Call& self, const PlanSettings& settings) {
             const Decision decision = without_gil([&] { return explain_call(self, settings); });
             return std::pair(decision.choice, decision.config);
           })
      .def("plan_exactly", plan_exactly, Unlocked())
      .def("willing_backends",
           [](const Call& self, const DeviceInfo& gpu) {
             infer_outputs(self);
             nb::typed<nb::list, nb::str> names;
             for (const GpuBackend& backend : find_op(self.op).gpu_backends) {
               if (!backend.why_not(self, gpu)) names.append(backend.name);
             }
             return names;
           })
      .def("problem_key", nb::overload_cast<const Call&>(problem_key))
      .def("for_cpu",
           [](const Call& self) {
             check_cpu_backend(self);
             return to_bytes(self.serialize());
           })
      .def(
          "run_on_cpu",
          [](const Call& self, AddressedTensors::Triples triples) {
            run_on_cpu(self, AddressedTensors(std::move(triples)).tensors());
          },
          Unlocked());

  module.def("normalize_choice", normalize_choice);
  module.def("op_is_in_place", [](std::string_view name) { return find_op(name).in_place; });
  module.def("op_broadcasts", [](std::string_view op) { return find_op(op).broadcasts; });
  module.def("op_knobs", [](std::string_view op) {
    nb::typed<nb::dict, nb::str, std::vector<int64_t>> knobs;
    for (const Knob& knob : find_op(op).knobs) knobs[knob.name.c_str()] = knob.choices;
    return knobs;
  });
  module.def("op_backends", [](std::string_view op) {
    nb::typed<nb::list, nb::str> names;
    for (const GpuBackend& backend : find_op(op).gpu_backends) names.append(backend.name);
    return names;
  });
  module.def("report_fallback", [](const std::string& op, const Iterable<Operand>& inputs, const std::string& taken,
                                   const std::vector<std::string>& reasons, const PlanSettings& settings) {
    report_fallback(op, to_operands(inputs), taken, reasons, settings.on_fallback, warn_in_python);
  });
  module.def("choose", [](const std::string& op, const Iterable<Operand>& inputs,
                          const Iterable<std::pair<nb::str, PlanFunction>>& pairs, const PlanSettings& settings,
                          bool quietly) {
    const DeviceInfo gpu = planning_target(settings);
    std::vector<Candidate> candidates;
    for (const nb::handle pair : pairs) candidates.push_back(to_candidate(pair, gpu));
    const std::vector<Operand> operands = about(op, [&] { return to_operands(inputs); });
    return choose(op, operands, candidates, quietly ? FallbackPolicy::kIgnore : settings.on_fallback, warn_in_python);
  });
  module.def("choose_config", [](std::optional<std::string> problem, std::string backend,
                                 const nb::typed<nb::callable, std::optional<nb::str>(KnobDict)>& why_not,
                                 const PlanSettings& settings, bool quietly) {
    const auto ask = [&](const KnobValues& config) { return nb::cast<std::optional<std::string>>(why_not(config)); };
    return choose_config({.problem = std::move(problem), .backend = std::move(backend), .why_not = ask}, settings,
                         planning_target(settings), quietly ? WarningSink() : warn_in_python);
  });
}

}  // namespace cubind::python
