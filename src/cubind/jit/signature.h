// A kernel's parameter types, learnt from the compiler: we ask it for the symbol of a variable template that is
// instantiated with the kernel's type, and demangle that. It works for extern "C" kernels too.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cubind/plan/kernel.h"

namespace cubind {

inline constexpr std::string_view kSignatureProbeName = "cubind_signature_of";
/// Goes at the end of the source.
inline constexpr std::string_view kSignatureProbe =
    "\n\ntemplate <class Kernel> __device__ char cubind_signature_of;\n";

std::string signature_expression(std::string_view kernel);

/// "scale<float>" for the symbol of `void scale<float>(const float*, ...)`.
std::string plain_name(const std::string& symbol);

/// Fills in the types of parameters whose sizes are known. A symbol that cannot be read leaves them as they are.
void add_parameter_types(std::vector<Parameter>& parameters, const std::string& probe_symbol);

}  // namespace cubind
