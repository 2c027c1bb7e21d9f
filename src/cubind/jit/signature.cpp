#include "cubind/jit/signature.h"

#include <cxxabi.h>

#include <cstdlib>
#include <map>
#include <memory>

#include "cubind/base/text.h"

namespace cubind {
namespace {

std::optional<DType> dtype_of(std::string_view type) {
  using enum DType;
  static const auto& types = *new std::map<std::string_view, DType>{
      {"bool", kBool},
      {"char", kInt8},
      {"signed char", kInt8},
      {"unsigned char", kUint8},
      {"short", kInt16},
      {"unsigned short", kUint16},
      {"int", kInt32},
      {"unsigned int", kUint32},
      {"long", kInt64},
      {"unsigned long", kUint64},
      {"long long", kInt64},
      {"unsigned long long", kUint64},
      {"float", kFloat32},
      {"double", kFloat64},
      {"__half", kFloat16},
      {"cutlass::half_t", kFloat16},
      {"__nv_bfloat16", kBfloat16},
      {"cutlass::bfloat16_t", kBfloat16},
      {"__nv_fp8_e4m3", kFloat8E4m3},
      {"cutlass::float_e4m3_t", kFloat8E4m3},
      {"__nv_fp8_e5m2", kFloat8E5m2},
      {"cutlass::float_e5m2_t", kFloat8E5m2},
      {"__nv_fp8_e8m0", kFloat8E8m0},
      {"cutlass::float_ue8m0_t", kFloat8E8m0},
  };
  const auto found = types.find(type);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

struct Vector {
  DType element;
  int64_t count;
};

/// One of CUDA's vector types, such as float4, ulonglong2, __half2 or __nv_fp8x4_e4m3.
std::optional<Vector> vector_of(std::string_view type) {
  if (type.starts_with("__nv_fp8x2_") || type.starts_with("__nv_fp8x4_")) {
    const auto element = dtype_of(concat("__nv_fp8", type.substr(10)));
    return element ? std::optional(Vector{*element, type[9] - '0'}) : std::nullopt;
  }
  for (const std::string_view suffix : {"_16a", "_32a", "_raw"}) {
    if (type.ends_with(suffix)) type.remove_suffix(suffix.size());
  }
  if (type.empty() || type.back() < '1' || type.back() > '4') return std::nullopt;
  std::string name(type.substr(0, type.size() - 1));
  if (name.ends_with("longlong")) name.insert(name.size() - 4, " ");
  const auto element = dtype_of(name.starts_with('u') ? "unsigned " + name.substr(1) : name);
  return element && element != DType::kBool ? std::optional(Vector{*element, type.back() - '0'}) : std::nullopt;
}

std::string_view without_qualifiers(std::string_view type) {
  for (const std::string_view qualifier : {" restrict", " __restrict", " volatile", " const"}) {
    if (type.ends_with(qualifier)) return without_qualifiers(type.substr(0, type.size() - qualifier.size()));
  }
  return type;
}

/// False if the name does not tell all that could be checked.
bool describe(Parameter& parameter, std::string_view declared) {
  parameter.type = declared;
  const std::string_view type = without_qualifiers(declared);
  if (type.ends_with('*')) return describe_pointer(parameter, without_qualifiers(type.substr(0, type.size() - 1)));
  return describe_value(parameter, type) || type == "CUtensorMap_st";
}

/// Splits "void (A<B, C>, int)" at the commas between parameters.
std::vector<std::string_view> parameter_types(std::string_view function, size_t opening) {
  std::vector<std::string_view> types;
  size_t start = opening + 1;
  int depth = 0;
  for (size_t at = start; at < function.size() && depth >= 0; ++at) {
    const char letter = function[at];
    if (letter == '(' || letter == '<' || letter == '[' || letter == '{') ++depth;
    if (letter == ')' || letter == '>' || letter == ']' || letter == '}') --depth;
    if ((depth < 0 || (depth == 0 && letter == ',')) && at > start) {
      types.push_back(trim(function.substr(start, at - start)));
      start = at + 1;
    }
  }
  return types;
}

bool describe_all(std::vector<Parameter>& parameters, const std::vector<std::string_view>& types) {
  if (types.size() != parameters.size()) return parameters.empty();
  bool complete = true;
  for (size_t at = 0; at < types.size(); ++at) complete = describe(parameters[at], types[at]) && complete;
  return complete;
}

/// Empty if it is no mangled name.
/// Where the parameters of a demangled function open.
size_t last_parenthesis(std::string_view name) {
  if (!name.ends_with(')')) return name.npos;
  int depth = 0;
  for (size_t at = name.size(); at-- > 0;) {
    if (name[at] == ')') ++depth;
    if (name[at] == '(' && --depth == 0) return at;
  }
  return name.npos;
}

}  // namespace

std::string demangled(const std::string& symbol) {
  if (!symbol.starts_with("_Z")) return "";
  const std::unique_ptr<char, decltype(&std::free)> text(abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr),
                                                         &std::free);
  return text ? text.get() : "";
}

bool describe_value(Parameter& parameter, std::string_view type) {
  if (const auto dtype = dtype_of(type); dtype && item_bytes(*dtype) == parameter.size_bytes) {
    parameter.kind = Parameter::Kind::kScalar;
    parameter.dtype = dtype;
    return true;
  }
  const auto vector = vector_of(type);
  const int64_t bytes = vector ? item_bytes(vector->element) : 0;
  // A raw vector and a pack of fp8 take their bits.
  if (!vector || bytes * vector->count != parameter.size_bytes || type.ends_with("_raw") ||
      type.starts_with("__nv_fp8")) {
    return false;
  }
  parameter.kind = Parameter::Kind::kStruct;
  for (int64_t at = 0; at < vector->count; ++at) {
    parameter.fields.push_back({.kind = Parameter::Kind::kScalar,
                                .size_bytes = bytes,
                                .dtype = vector->element,
                                .name = concat(".", "xyzw"[at]),
                                .offset_bytes = at * bytes});
  }
  return true;
}

bool describe_pointer(Parameter& parameter, std::string_view element) {
  parameter.kind = Parameter::Kind::kPointer;
  if (element == "void" || element == "char" || element == "unsigned char" || element.ends_with('*')) return true;
  if (const auto vector = vector_of(element)) {
    parameter.vector_bytes = vector->count * item_bytes(vector->element);
    point_to_groups(parameter, vector->element);
    return true;
  }
  if (element.ends_with("::complex<float>") || element.ends_with("::complex<double>")) {
    point_to_groups(parameter, element.ends_with("<float>") ? DType::kFloat32 : DType::kFloat64);
    return true;
  }
  parameter.dtype = dtype_of(element.ends_with("_raw") ? element.substr(0, element.size() - 4) : element);
  return parameter.dtype.has_value();
}

void point_to_groups(Parameter& parameter, std::optional<DType> dtype) {
  parameter.points_to_groups = true;
  // Kernels move any data as uint4 and its kin.
  parameter.dtype = dtype && name_of(*dtype).starts_with("uint") ? std::nullopt : dtype;
}

std::string signature_expression(std::string_view kernel) {
  return concat("&", kSignatureProbeName, "<decltype(", kernel, ")>");
}

std::string plain_name(const std::string& symbol) {
  const std::string text = demangled(symbol);
  if (text.empty()) return symbol;
  std::string_view name = text;
  if (name.starts_with("void ")) name.remove_prefix(5);
  return std::string(name.substr(0, last_parenthesis(name)));
}

bool add_parameter_types(std::vector<Parameter>& parameters, const std::string& probe_symbol) {
  // A symbol with internal linkage gets a prefix that is not part of its mangled name.
  const size_t start = probe_symbol.find("_Z19cubind_signature_of");
  const std::string text = start == std::string::npos ? "" : demangled(probe_symbol.substr(start));
  return describe_all(parameters, parameter_types(text, text.find('(')));
}

void add_ptx_type(Parameter& parameter, std::string_view type) {
  // Compilers write .u32 for a signed integer too, and .b32 says nothing.
  if (type.starts_with(".u") || type.starts_with(".s")) parameter.kind = Parameter::Kind::kInteger;
  if (type == ".f16" || type == ".f32" || type == ".f64") {
    parameter.kind = Parameter::Kind::kScalar;
    parameter.dtype = parse_dtype(concat("float", type.substr(2)));
  }
}

bool add_mangled_types(std::vector<Parameter>& parameters, const std::string& kernel_symbol) {
  const std::string text = demangled(kernel_symbol);
  const size_t opening = last_parenthesis(text);
  return opening != text.npos && describe_all(parameters, parameter_types(text, opening));
}

}  // namespace cubind
