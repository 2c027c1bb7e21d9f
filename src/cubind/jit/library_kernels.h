// The kernels of library ops.
#pragma once

#include "cubind/device/parameters.cuh"
#include "cubind/jit/binary.h"
#include "cubind/plan/fields.h"

namespace cubind {

/// A struct of constants that a tuned kernel is compiled for. It is generated in front of the kernel's header, in the
/// namespace cubind::generated. The kernel reads `Config::stages`, or fills the fields of the same names in a struct of
/// its own with `Config::as<Tiling>()`.
///
///     Constants("Config").set("stages", 4).set("is_bf16", true)
class Constants {
 public:
  explicit Constants(std::string name) : name_(std::move(name)) {}

  /// A bool stays one. Other integers and enums become int.
  template <class Value>
  Constants& set(std::string_view name, Value value) {
    return add(std::same_as<Value, bool> ? "bool" : "int", name, static_cast<int64_t>(value));
  }

  [[nodiscard]] std::string source() const;

 private:
  Constants& add(std::string_view type, std::string_view name, int64_t value);

  std::string name_;
  std::string members_;
  std::string assignments_;
};

/// The options that a tuned kernel has as constants, and a portable one as the fields of a `Type`, listed once.
///
///     KernelOptions<Features>("Features").set<&Features::has_mask>(true).set<&Features::dim>(64)
template <class Type>
class KernelOptions {
 public:
  explicit KernelOptions(std::string name) : constants_(std::move(name)) {}

  template <auto kField>
  KernelOptions& set(auto given) {
    const auto value = static_cast<std::remove_cvref_t<decltype(Type{}.*kField)>>(given);
    fields_.set(fields_.operator->()->*kField, value);
    constants_.set(name_of<kField>(), value);
    return *this;
  }

  /// For a parameter that derives from `Type`.
  template <class Derived>
  void set_base_of(Fields<Derived>& derived) const {
    derived.set(static_cast<const Type&>(*derived.operator->()), fields_);
  }

  [[nodiscard]] const Fields<Type>& fields() const { return fields_; }
  [[nodiscard]] const Constants& constants() const { return constants_; }

 private:
  /// GCC and Clang both spell this function with "kField = &Type::name", and then ';', ',' or ']'.
  template <auto kField>
  static auto name_of() {
    std::string_view text = __PRETTY_FUNCTION__;
    text.remove_prefix(text.find("kField = "));
    text = text.substr(0, text.find_first_of(";,]"));
    return text.substr(text.rfind(':') + 1);
  }

  Fields<Type> fields_;
  Constants constants_;
};

inline Fields<device::Divisor> divisor_fields(const Expr& value) {
  Fields<device::Divisor> fields;
  return fields.set(fields->reciprocal, (int64_t{1} << 62) / max(value, 1) + 1).set(fields->value, value);
}

/// Compiles a kernel of an embedded header, such as "cubind/ops/cast/gpu/tuned.cuh". Throws Unsupported without NVRTC.
/// `definitions` is source that goes between the constants and the header.
Binary tuned_binary(std::string_view header, const std::string& kernel, Arch arch,
                    const std::vector<Constants>& constants = {}, std::string_view definitions = {});

/// A kernel that the build has compiled, of ops/<op_folder>/portable.cu or of the part that a portable.cmake so names.
/// Takes a cubin if one runs on `arch`, and else the newest PTX that does. Only the sizes of its parameters are known.
/// For an emulated `arch` it is PTX of the same source and target as that image.
Binary portable_binary(std::string_view op_folder, const std::string& kernel, Arch arch);

}  // namespace cubind
