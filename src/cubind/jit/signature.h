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

/// Empty if it is no symbol of C++.
std::string demangled(const std::string& symbol);

/// "scale<float>" for the symbol of `void scale<float>(const float*, ...)`.
std::string plain_name(const std::string& symbol);

/// Fills in the types of parameters whose sizes are known. A symbol that cannot be read leaves them as they are. False
/// if the names do not tell all, as of a struct or an enum; see layouts.h.
bool add_parameter_types(std::vector<Parameter>& parameters, const std::string& probe_symbol);
/// The same from a kernel's own symbol, unless that is extern "C".
bool add_mangled_types(std::vector<Parameter>& parameters, const std::string& kernel_symbol);
/// From a type of PTX, such as ".f32".
void add_ptx_type(Parameter& parameter, std::string_view type);

/// These two give false if they do not know the type by its name.
bool describe_value(Parameter& parameter, std::string_view type);
bool describe_pointer(Parameter& parameter, std::string_view element);
/// For a pointer to vectors, arrays or structs, with the type that all their numbers have.
void point_to_groups(Parameter& parameter, std::optional<DType> dtype);

}  // namespace cubind
