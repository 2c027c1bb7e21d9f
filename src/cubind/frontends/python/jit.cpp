// Modules, binaries and the cache.
#include "cubind/base/files.h"
#include "cubind/driver/toolkit.h"
#include "cubind/frontends/python/casters.h"
#include "cubind/jit/cache.h"
#include "cubind/jit/module.h"

namespace cubind::python {
namespace {

using Paths = std::vector<std::filesystem::path>;
using Defines = std::map<std::string, std::string>;
using Options = std::vector<std::string>;

Paths locate_in_packages(const std::string& part) {
  Paths paths;
  with_gil([&] { paths = nb::cast<Paths>(nb::module_::import_("cubind._base.toolkit").attr("locate")(part)); });
  return paths;
}

void bind_binary(nb::module_& module) {
  nb::class_<Resources>(module, "Resources", "What a kernel uses of an SM. smem_bytes is its static shared memory.")
      .def_ro("registers", &Resources::registers)
      .def_ro("smem_bytes", &Resources::smem_bytes)
      .def_ro("stack_bytes", &Resources::stack_bytes)
      .def_ro("spill_store_bytes", &Resources::spill_store_bytes)
      .def_ro("spill_load_bytes", &Resources::spill_load_bytes)
      .def("__repr__", [](const Resources& self) { return concat(self); });

  nb::class_<Binary>(module, "Binary", "A compiled kernel. An artifact that cannot be had raises Unsupported.")
      .def_prop_ro("name", [](const Binary& self) { return self.kernel().name; })
      .def_prop_ro("arch", [](const Binary& self) { return self.kernel().image->arch.name(); })
      .def_prop_ro("ptx", [](const Binary& self) { return to_text(self.ptx()); })
      .def_prop_ro("cubin", [](const Binary& self) { return to_bytes(self.cubin()); })
      .def_prop_ro("sass", [](const Binary& self) { return to_text(without_gil([&] { return self.sass(); })); })
      .def_prop_ro("ir", [](const Binary& self) { return to_bytes(without_gil([&] { return self.ir(); })); })
      .def_prop_ro("log", [](const Binary& self) { return to_text(self.log()); })
      .def_prop_ro("resources", &Binary::resources)
      .def("__repr__", [](const Binary& self) {
        return concat("<Binary ", self.kernel().name, " for ", self.kernel().image->arch.name(), ">");
      });
}

}  // namespace

void bind_jit(nb::module_& module) {
  set_toolkit_locator(locate_in_packages);
  bind_binary(module);
  nb::class_<Module>(module, "Module")
      .def_static("from_source",
                  [](const nb::bytes& text, const std::filesystem::path& file, int first_line, Paths include_dirs,
                     Defines defines, Options options) {
                    return Module(Source{std::string(view_of(text)), file, first_line, std::move(include_dirs),
                                         std::move(defines), std::move(options)});
                  })
      .def_static("from_file",
                  [](const std::filesystem::path& path, Paths include_dirs, Defines defines, Options options) {
                    return Module::from_file(path, {.include_dirs = std::move(include_dirs),
                                                    .defines = std::move(defines),
                                                    .options = std::move(options)});
                  })
      .def_static("from_ptx", [](const nb::bytes& text) { return Module::from_ptx(view_of(text)); })
      .def_static("from_cubin", [](const nb::bytes& bytes) { return Module::from_cubin(std::string(view_of(bytes))); })
      .def("made_of",
           [](const Module& self) -> TupleOf<nb::any> {
             if (const Image* image = self.image()) {
               return nb::make_tuple(image->kind == Image::Kind::kPtx ? "ptx" : "cubin", to_bytes(image->bytes));
             }
             const Source& source = *self.source();
             return nb::make_tuple("source", to_bytes(source.text), std::filesystem::path(source.file),
                                   source.first_line, source.include_dirs, source.defines, source.options);
           })
      .def_prop_ro("image_arch", [](const Module& self) { return self.contents().arch.name(); })
      .def_prop_ro("image_symbols",
                   [](const Module& self) {
                     std::vector<std::string> symbols;
                     for (const auto& [symbol, entry] : self.contents().kernels) symbols.push_back(symbol);
                     return symbols;
                   })
      .def_prop_ro("declared_kernels", [](const Module& self) { return to_text(join(self.declared_kernels())); })
      .def("compile_for",
           [](const Module& self, const std::string& kernel, const DeviceInfo& gpu) {
             return without_gil([&] { return self.compile(kernel, gpu.arch); });
           })
      .def("compile", [](const Module& self, const std::string& kernel, const std::string& arch) {
        return without_gil([&] { return self.compile(kernel, Arch::parse(arch)); });
      });

  module.def("read_image", [](const std::filesystem::path& path) { return to_bytes(read_file(path, kMaxImageBytes)); });
  module.def("cache_stats", [] {
    const CacheStats stats = cache_stats();
    return std::map<std::string, int64_t>{
        {"compilations", stats.compilations}, {"disk_hits", stats.disk_hits}, {"memory_hits", stats.memory_hits}};
  });
  module.def("clear_memory_cache", clear_memory_cache);
  module.def("nvrtc_version", [] { return std::pair(nvrtc_info().major, nvrtc_info().minor); });
}

}  // namespace cubind::python
