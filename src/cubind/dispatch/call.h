// One use of a library op: its operands' specs and its static attributes.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "cubind/plan/spec.h"

namespace cubind {

struct Operand {
  std::string name;
  Spec spec;
};

using Attribute = std::variant<bool, int64_t, double, std::string>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

/// Values for a backend's knobs. A knob that is left out is chosen by the op.
using Config = std::map<std::string, int64_t, std::less<>>;

/// The getters are for attributes that the op's rules have passed. One that is left out takes `otherwise`.
struct Call {
  std::string op;
  std::vector<Operand> inputs;  ///< Optional ones are simply left out.
  Attributes attributes;
  Config config;
  std::string backend = "auto";
  /// How many leading dimensions vmap has added to every operand.
  int mapped_rank = 0;
  /// In elements, for the inputs and outputs that are not dense, by name. Only a PlanFamily sets any.
  std::map<std::string, Shape, std::less<>> strides;

  [[nodiscard]] const Spec& input(std::string_view name) const;
  /// Null if there is none of that name.
  [[nodiscard]] const Spec* find(std::string_view name) const;
  [[nodiscard]] bool has_input(std::string_view name) const { return find(name) != nullptr; }
  /// Of the input or output of that name, which has that shape.
  [[nodiscard]] Shape strides_of(std::string_view name, const Shape& shape) const;

  void set(const char* name, std::optional<Attribute> value) {
    if (value) attributes[name] = std::move(*value);
  }
  [[nodiscard]] bool has(std::string_view attribute) const { return attributes.contains(attribute); }
  [[nodiscard]] bool flag(std::string_view name) const;
  [[nodiscard]] int64_t integer(std::string_view name, int64_t otherwise) const;
  [[nodiscard]] double real(std::string_view name, double otherwise) const;
  /// A choice in lower case, or "".
  [[nodiscard]] std::string text(std::string_view name) const;
  /// Its position among the op's choices for it.
  [[nodiscard]] int choice(std::string_view name) const;
  [[nodiscard]] int64_t knob(std::string_view name, int64_t otherwise) const;

  /// As in "mxfp8.quantize(x: bfloat16[4, 64])".
  [[nodiscard]] std::string describe() const;

  /// A versioned format, for programs that are exported for the CPU. It has the inputs' names but not their specs.
  [[nodiscard]] std::string serialize() const;
  static Call deserialize(std::string_view bytes);
};

/// Leaves out the inputs that are not given.
Call make_call(std::string op, const std::vector<std::pair<std::string, std::optional<Spec>>>& inputs);

std::string describe_call(std::string_view op, const std::vector<Operand>& inputs);

}  // namespace cubind
