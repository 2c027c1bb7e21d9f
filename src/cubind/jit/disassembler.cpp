#include "cubind/jit/disassembler.h"

#include "cubind/base/error.h"
#include "cubind/base/files.h"
#include "cubind/base/process.h"
#include "cubind/driver/toolkit.h"

namespace cubind {

std::string disassemble(std::string_view cubin, std::string_view symbol) {
  const auto program = find_toolkit_program("nvdisasm");
  if (!program) throw Unsupported("SASS needs nvdisasm, which was not found; install the package nvidia-cuda-nvdisasm");
  const TemporaryFolder folder;
  write_file(folder / "kernel.cubin", cubin);
  const auto [succeeded, listing] = folder.run(*program, {"--print-code", "kernel.cubin"});
  if (!succeeded) throw Error(program->string(), " failed: ", trim(listing), "; upgrade nvidia-cuda-nvdisasm");
  constexpr std::string_view kRule = "//--------------------- ";
  const size_t start = listing.find(concat(kRule, ".text.", symbol, " "));
  if (start == std::string::npos) return listing;
  return listing.substr(start, listing.find(kRule, start + 1) - start);
}

}  // namespace cubind
