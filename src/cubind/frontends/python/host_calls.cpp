// What another compiler's front end needs: the cache, and the step that calls its host code.
#include <algorithm>

#include "cubind/base/hash.h"
#include "cubind/driver/host_function.h"
#include "cubind/frontends/python/casters.h"
#include "cubind/jit/cache.h"
#include "cubind/jit/launcher.h"
#include "cubind/jit/module.h"
#include "cubind/plan/plan.h"

namespace cubind::python {
namespace {

/// Done ahead, because no Python may run while a Plan is loaded.
void note_package_dirs() {
  std::vector<std::filesystem::path> dirs;
  for (const nb::handle entry : nb::module_::import_("sys").attr("path")) {
    std::filesystem::path dir;
    if (nb::try_cast(entry, dir) && !dir.empty()) dirs.push_back(std::move(dir));
  }
  set_package_dirs(std::move(dirs));
}

void add_host_call(Plan& plan, std::string name, const std::string& arch, const nb::bytes& library,
                   const std::vector<int>& buffers, const Iterable<std::variant<Expr, double>>& numbers,
                   const std::vector<int>& workspaces) {
  note_package_dirs();
  HostCallStep step{
      .name = std::move(name),
      .library = Image::make(Image::Kind::kHostLibrary, Arch::parse(arch), std::string(view_of(library)))};
  for (const int index : buffers) step.args.emplace_back(Pointer{index, 0, plan.buffer(index).dtype});
  for (const nb::handle number : numbers) {
    if (nb::isinstance<nb::float_>(number)) {
      step.args.emplace_back(nb::cast<double>(number));
    } else {
      step.args.emplace_back(to_expr(number, "a size"));
    }
  }
  for (const int index : workspaces) step.args.emplace_back(Pointer{index, 0, plan.buffer(index).dtype});
  plan.add_step(std::move(step));
}

/// The GIL is held throughout, so callers must not ask for one key in two threads at once.
auto cached_parts(const nb::bytes& key, const nb::typed<nb::callable, Iterable<nb::bytes>()>& make) {
  const auto entry = cached(digest_of(view_of(key)), [&] {
    NvrtcOutput output{.succeeded = true};  // An entry's list of names holds any bytes.
    for (const nb::handle part : make()) output.lowered_names.emplace_back(view_of(nb::cast<nb::bytes>(part)));
    return output;
  });
  nb::typed<nb::list, nb::bytes> parts;
  for (const std::string& part : entry->lowered_names) parts.append(to_bytes(part));
  return parts;
}

}  // namespace

void bind_host_calls(nb::module_& module) {
  note_package_dirs();
  module.def("add_host_call", add_host_call, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg("workspaces") = std::vector<int>());
  module.def("add_launcher_call", [](Plan& plan, const Module& source, const std::string& name, const DeviceInfo& gpu,
                                     const std::vector<Argument>& args) {
    plan.call(without_gil([&] { return source.compile_launcher(name, gpu.arch); }), args);
  });
  module.def("may_wait", [](const Plan& plan) {
    return std::ranges::any_of(plan.steps(), [](const Step& step) {
      const auto* call = std::get_if<HostCallStep>(&step);
      return call != nullptr && may_wait(*call->library);
    });
  });
  module.def("is_input", [](const Plan& plan, int index) { return plan.buffer(index).role == Buffer::Role::kInput; });
  module.def("cached_parts", cached_parts);
}

}  // namespace cubind::python
