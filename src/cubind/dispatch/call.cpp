#include "cubind/dispatch/call.h"

#include <algorithm>
#include <bit>

#include "cubind/base/error.h"

namespace cubind {
namespace {

constexpr Format kCallFormat = {.magic = "cubind-call\n", .version = 1, .title = "call of a CPU op"};
constexpr size_t kMaxEntries = 1024;

std::string show(const Attribute& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "True" : "False";
  if (const auto* text = std::get_if<std::string>(&value)) return concat("\"", *text, "\"");
  return std::visit([](const auto& number) { return concat(std::showpoint, number); }, value);
}

template <class Type>
Type get(const Call& call, std::string_view name, Type otherwise, std::string_view expected) {
  const auto found = call.attributes.find(name);
  if (found == call.attributes.end()) return otherwise;
  if (const auto* value = std::get_if<Type>(&found->second)) return *value;
  throw InvalidArgument(call.op, ": ", name, " is ", show(found->second), "; pass ", expected);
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

bool Call::flag(std::string_view name, bool otherwise) const { return get(*this, name, otherwise, "True or False"); }

int64_t Call::integer(std::string_view name, int64_t otherwise) const {
  return get(*this, name, otherwise, "an integer");
}

double Call::real(std::string_view name, double otherwise) const {
  const auto found = attributes.find(name);
  const auto* whole = found == attributes.end() ? nullptr : std::get_if<int64_t>(&found->second);
  return whole != nullptr ? static_cast<double>(*whole) : get(*this, name, otherwise, "a number");
}

int Call::choice(std::string_view name, std::initializer_list<std::string_view> choices) const {
  const std::string expected = concat("one of \"", join(choices, "\", \""), "\"");
  const std::string value = get(*this, name, std::string(*choices.begin()), expected);
  const auto* found = std::ranges::find(choices, normalize_choice(value));
  if (found == choices.end()) throw InvalidArgument(op, ": ", name, " is ", show(value), "; pass ", expected);
  return static_cast<int>(found - choices.begin());
}

int64_t Call::knob(std::string_view name, int64_t otherwise) const {
  const auto found = config.find(name);
  return found == config.end() ? otherwise : found->second;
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
