// How cubind's value types look from Python. The stub _core.pyi is generated from the bindings' C++ types.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "cubind/base/error.h"
#include "cubind/dispatch/call.h"
#include "cubind/frontends/python/gil.h"
#include "cubind/plan/spec.h"

namespace cubind::python {

namespace nb = nanobind;

/// An object that the binding converts itself, for the sake of the error message. The stub shows it as a `T`.
template <class T>
using Unconverted = nb::typed<nb::handle, T>;
template <class T>
using Iterable = nb::typed<nb::iterable, T>;
template <class T>
using TupleOf = nb::typed<nb::tuple, T, nb::ellipsis>;
using Namespace = nb::typed<nb::dict, nb::str, nb::any>;
using Unlocked = nb::call_guard<WithoutGil>;

/// An Expr whose value is not known yet. One that is known is an int in Python.
struct Size {
  Expr expr;
};

/// Any thread may call it.
void warn_in_python(const std::string& message);

/// Nothing if the object is neither an integer nor a Size. Throws InvalidArgument for an integer past 64 bits.
std::optional<Expr> try_expr(nb::handle object);
/// `what` starts the message if the object is no such thing.
Expr to_expr(nb::handle object, std::string_view what);
Condition to_condition(nb::handle object);
Shape to_shape(nb::handle sizes, std::string_view what);

/// A spec crosses as a pair of its shape and its dtype's name.
Spec to_spec(nb::handle pair);
/// From pairs of a name and a spec.
std::vector<Operand> to_operands(nb::handle pairs);

/// Tensors that cross as triples of an address, a shape and a dtype's name.
class AddressedTensors {
 public:
  using Triples = std::vector<std::tuple<uintptr_t, std::vector<int64_t>, std::string>>;

  explicit AddressedTensors(Triples triples) : triples_(std::move(triples)) {}
  /// Their shapes live as long as this.
  [[nodiscard]] std::vector<Tensor> tensors() const;

 private:
  Triples triples_;
};

inline nb::bytes to_bytes(std::string_view bytes) { return nb::bytes(bytes.data(), bytes.size()); }
inline std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
/// Paths, and the input that a compiler echoes, need not be UTF-8.
nb::str to_text(std::string_view text);
std::vector<nb::str> to_texts(const std::vector<std::string>& texts);

void bind_sizes(nb::module_& module);
void bind_jit(nb::module_& module);
void bind_installation(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_host_calls(nb::module_& module);
void bind_splits(nb::module_& module);
void bind_dispatch(nb::module_& module);
void bind_emulation(nb::module_& module);
void bind_direct(nb::module_& module);
void bind_check(nb::module_& module);
void bind_eager(nb::module_& module);
void bind_tuning(nb::module_& module);

}  // namespace cubind::python

// These three convert only to Python, since a caster cannot throw.
namespace nanobind::detail {

template <>
struct type_caster<cubind::Expr> : type_caster<std::variant<int64_t, cubind::python::Size>> {
  static handle from_cpp(const cubind::Expr& expr, rv_policy /*policy*/, cleanup_list* cleanup) noexcept {
    if (const auto value = expr.known()) return PyLong_FromLongLong(*value);
    return make_caster<cubind::python::Size>::from_cpp(cubind::python::Size{expr}, rv_policy::move, cleanup);
  }
};

template <>
struct type_caster<cubind::Spec> : type_caster<std::pair<cubind::python::TupleOf<cubind::Expr>, str>> {
  static handle from_cpp(const cubind::Spec& spec, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept try {
    return nanobind::make_tuple(nanobind::tuple(nanobind::cast(spec.shape)), name_of(spec.dtype)).release();
  } catch (const std::exception&) {
    return {};
  }
};

template <>
struct type_caster<cubind::Operand> : type_caster<std::pair<str, cubind::Spec>> {
  static handle from_cpp(const cubind::Operand& operand, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept try {
    return nanobind::make_tuple(cubind::python::to_text(operand.name), operand.spec).release();
  } catch (const std::exception&) {
    return {};
  }
};

}  // namespace nanobind::detail
