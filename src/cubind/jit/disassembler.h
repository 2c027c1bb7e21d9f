// SASS, through nvdisasm.
#pragma once

#include <string>
#include <string_view>

namespace cubind {

/// The machine code of one kernel and of the functions inside its section. Throws Unsupported, and names the package
/// to install, if nvdisasm is absent.
std::string disassemble(std::string_view cubin, std::string_view symbol);

}  // namespace cubind
