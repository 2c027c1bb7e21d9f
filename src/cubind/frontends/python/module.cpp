// The extension cubind._core: its errors, and what JAX must register.
#include "cubind/emulator/emulator.h"
#include "cubind/frontends/python/casters.h"
#include "cubind/frontends/xla/handlers.h"

namespace cubind::python {
namespace {

void raise_as(const char* type, const Error& error) {
  PyErr_SetObject(nb::module_::import_("cubind._base.errors").attr(type).ptr(), to_text(error.what()).ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  if (!thrown) sleep_for_good();  // Python is ending this thread, inside a function of the user's.
  try {
    std::rethrow_exception(thrown);
  } catch (const emulator::KernelFault& fault) {
    const nb::object type = nb::module_::import_("cubind._base.errors").attr("KernelFault");
    PyErr_SetObject(type.ptr(), type(to_text(fault.what()), name_of(fault.kind), to_text(fault.buffer)).ptr());
  } catch (const InvalidArgument& error) {
    raise_as("InvalidArgument", error);
  } catch (const CompileError& error) {
    raise_as("CompileError", error);
  } catch (const Unsupported& error) {
    raise_as("Unsupported", error);
  } catch (const FallbackError& error) {
    raise_as("FallbackError", error);
  } catch (const Error& error) {
    raise_as("Error", error);
  }
}

std::pair<nb::str, Namespace> from_target(const xla_ffi::Target& target) {
  Namespace stages;
  if (target.instantiate != nullptr) stages["instantiate"] = nb::capsule(target.instantiate);
  stages["execute"] = nb::capsule(target.execute);
  return {to_text(target.name), stages};
}

}  // namespace

nb::str to_text(std::string_view text) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

std::vector<nb::str> to_texts(const std::vector<std::string>& texts) {
  std::vector<nb::str> list;
  list.reserve(texts.size());
  for (const std::string& text : texts) list.push_back(to_text(text));
  return list;
}

}  // namespace cubind::python

NB_MODULE(_core, module) {
  using namespace cubind::python;  // NOLINT(google-build-using-namespace)
  // JAX's caches hold our objects until the process ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.attr("version") = CUBIND_VERSION;
  bind_sizes(module);
  bind_jit(module);
  bind_installation(module);
  bind_plan(module);
  bind_host_calls(module);
  bind_splits(module);
  bind_dispatch(module);
  bind_emulation(module);
  bind_direct(module);
  bind_check(module);
  bind_eager(module);
  bind_tuning(module);
  module.def("xla_gpu_target", [] { return from_target(cubind::xla_ffi::gpu_target()); });
  module.def("xla_unrecorded_gpu_target", [] { return from_target(cubind::xla_ffi::unrecorded_gpu_target()); });
  module.def("xla_cpu_target", [] { return from_target(cubind::xla_ffi::cpu_target()); });
  module.def("xla_emulator_target", [] { return from_target(cubind::xla_ffi::emulator_target()); });
}
