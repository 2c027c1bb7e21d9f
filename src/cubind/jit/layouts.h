// What the names of a kernel's parameter types do not tell: the fields of structs, and which types are enums. A second
// compilation declares a pointer to the kernel's type, and its debug information describes every parameter.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cubind/plan/kernel.h"

namespace cubind {

inline constexpr std::string_view kLayoutProbeName = "cubind_layout_of";
/// Goes at the end of the source.
inline constexpr std::string_view kLayoutProbe = "\n\ntemplate <class Kernel> __device__ Kernel* cubind_layout_of;\n";

std::string layout_expression(std::string_view kernel);

/// Completes the parameters from the PTX of that compilation. One that it does not describe stays as it is.
void add_layouts(std::vector<Parameter>& parameters, std::string_view ptx);

}  // namespace cubind
