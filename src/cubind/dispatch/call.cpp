#include "cubind/dispatch/call.h"

#include <algorithm>
#include <bit>

#include "cubind/base/error.h"
#include "cubind/dispatch/op.h"

namespace cubind {
namespace {

constexpr Format kCallFormat = {.magic = "cubind-call\n", .version = 1, .title = "call of a CPU op"};
constexpr size_t kMaxEntries = 1024;

template <class Type>
Type get(const Call& call, std::string_view name, const Type& otherwise) {
  const auto found = call.attributes.find(name);
  const Type* value = found == call.attributes.end() ? nullptr : std::get_if<Type>(&found->second);
  return value == nullptr ? otherwise : *value;
}

}  // namespace

const Spec* Call::find(std::string_view name) const {
  const auto found = std::ranges::find(inputs, name, &Operand::name);
  return found == inputs.end() ? nullptr : &found->spec;
}

const Spec& Call::input(std::string_view name) const {
  if (const Spec* spec = find(name)) return *spec;
  throw InvalidArgument(op, ": the operand ", name, " is missing");
}

Shape Call::strides_of(std::string_view name, const Shape& shape) const {
  if (const auto found = strides.find(name); found != strides.end()) return found->second;
  Shape dense(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) dense[axis] = product(std::span(shape).subspan(axis + 1));
  return dense;
}

bool Call::flag(std::string_view name) const { return get(*this, name, false); }

int64_t Call::integer(std::string_view name, int64_t otherwise) const { return get(*this, name, otherwise); }

double Call::real(std::string_view name, double otherwise) const {
  return has(name) ? get(*this, name, static_cast<double>(integer(name, 0))) : otherwise;
}

std::string Call::text(std::string_view name) const { return normalize_choice(get<std::string>(*this, name, "")); }

int Call::choice(std::string_view name) const {
  if (!has(name)) return 0;
  const auto& choices = std::ranges::find(find_op(op).attributes, name, &AttributeRule::name)->choices;
  return static_cast<int>(std::ranges::find(choices, text(name)) - choices.begin());
}

int64_t Call::knob(std::string_view name, int64_t otherwise) const {
  const auto found = config.find(name);
  return found == config.end() ? otherwise : found->second;
}

Call make_call(std::string op, const std::vector<std::pair<std::string, std::optional<Spec>>>& inputs) {
  Call call{.op = std::move(op)};
  for (const auto& [name, spec] : inputs) {
    if (spec) call.inputs.push_back({name, *spec});
  }
  return call;
}

std::string describe_call(std::string_view op, const std::vector<Operand>& inputs) {
  std::vector<std::string> shown;
  shown.reserve(inputs.size());
  for (const Operand& input : inputs) shown.push_back(concat(input.name, ": ", input.spec));
  return concat(op, "(", join(shown), ")");
}

std::string Call::describe() const { return describe_call(op, inputs); }

std::string Call::serialize() const {
  ArchiveWriter out(kCallFormat);
  out.text(op);
  out.integer(mapped_rank);
  out.count(inputs.size());
  for (const Operand& input : inputs) out.text(input.name);
  out.count(attributes.size());
  for (const auto& [name, value] : attributes) {
    out.text(name);
    out.count(value.index());
    if (const auto* flag = std::get_if<bool>(&value)) out.choice(*flag);
    if (const auto* whole = std::get_if<int64_t>(&value)) out.integer(*whole);
    if (const auto* number = std::get_if<double>(&value)) out.integer(std::bit_cast<int64_t>(*number));
    if (const auto* text = std::get_if<std::string>(&value)) out.text(*text);
  }
  return std::move(out).finish();
}

Call Call::deserialize(std::string_view bytes) {
  ArchiveReader in(kCallFormat, bytes);
  Call call{.op = in.text()};
  call.mapped_rank = static_cast<int>(in.count(kMaxRank));
  for (size_t left = in.count(kMaxEntries); left > 0; --left) call.inputs.push_back({.name = in.text()});
  for (size_t left = in.count(kMaxEntries); left > 0; --left) {
    Attribute& value = call.attributes[in.text()];
    switch (in.count(3)) {
      case 0: value = in.flag(); break;
      case 1: value = in.integer(); break;
      case 2: value = std::bit_cast<double>(in.integer()); break;
      default: value = in.text();
    }
  }
  in.finish();
  return call;
}

}  // namespace cubind
