// Compiles an op's portable kernels during the build, so that the build needs no nvcc.
// Usage: cubind_precompile SOURCE INCLUDE_DIR OUTPUT, where OUTPUT is named like sm_90.cubin or sm_80.ptx.
#include <iostream>

#include "cubind/base/error.h"
#include "cubind/base/files.h"
#include "cubind/driver/nvrtc.h"
#include "cubind/jit/source.h"

int main(int count, char** arguments) try {
  if (count != 4) throw cubind::InvalidArgument("usage: cubind_precompile SOURCE INCLUDE_DIR OUTPUT");
  const std::filesystem::path output = arguments[3];
  const bool ptx = output.extension() == ".ptx";
  const std::string sm = output.stem().string().substr(3);
  const cubind::NvrtcOutput compiled = cubind::run_nvrtc(
      {.text = cubind::read_file(arguments[1], cubind::kMaxSourceBytes),
       .file_name = "portable.cu",
       .options = {(ptx ? "-arch=compute_" : "-arch=sm_") + sm, "--std=c++20", std::string("-I") + arguments[2]}});
  if (!compiled.succeeded) throw cubind::CompileError(arguments[1], ":\n", compiled.log);
  std::cerr << compiled.log;
  cubind::write_file(output, ptx ? compiled.ptx : compiled.cubin);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
