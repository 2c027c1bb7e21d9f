#include "cubind/dispatch/declaration.h"

#include <algorithm>
#include <cctype>
#include <iterator>
#include <ranges>

#include "cubind/base/error.h"
#include "cubind/dispatch/op_shapes.h"

namespace cubind {
namespace {

bool takes_leading(const OperandRule& rule) { return rule.axes.starts_with("..."); }

std::string shown(const OperandRule& rule, int rank) {
  std::vector<std::string> axes = axes_at_rank(rule, rank);
  if (takes_leading(rule) && rank > 0) axes.insert(axes.begin(), "...");
  return concat("[", join(axes), "]");
}

std::string way_out(const OperandRule& rule) {
  return "; " + (rule.hint.empty() ? concat(rule.name, " is read as ", shown(rule, kMaxRank)) : rule.hint);
}

template <class Rule>
std::string names_of(const std::vector<Rule>& rules) {
  std::vector<std::string> names;
  std::ranges::transform(rules, std::back_inserter(names), &Rule::name);
  return names.empty() ? "it has none" : "it has " + join(names);
}

std::string show(const Attribute& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "True" : "False";
  if (const auto* text = std::get_if<std::string>(&value)) return concat("\"", *text, "\"");
  return std::visit([](const auto& number) { return concat(number); }, value);
}

/// What to pass instead, if the value breaks the rule.
std::optional<std::string> instead_of(const Attribute& value, const AttributeRule& rule) {
  using enum AttributeRule::Kind;
  if (std::holds_alternative<bool>(value) && (rule.kind == kFlag || rule.kind == kFlagOrChoice)) return std::nullopt;
  if (rule.kind == kFlag) return "True or False";
  if (rule.kind == kChoice || rule.kind == kFlagOrChoice) {
    const auto* text = std::get_if<std::string>(&value);
    if (rule.choices.empty()) return text == nullptr ? std::optional("a text") : std::nullopt;
    if (text != nullptr && std::ranges::count(rule.choices, normalize_choice(*text)) != 0) return std::nullopt;
    return concat(rule.kind == kChoice ? "" : "True, False or ", "one of \"", join(rule.choices, "\", \""), "\"");
  }
  const auto* whole = std::get_if<int64_t>(&value);
  const auto* real = rule.kind == kReal ? std::get_if<double>(&value) : nullptr;
  if (whole == nullptr && real == nullptr) return rule.kind == kReal ? "a number" : "an integer";
  const double number = real != nullptr ? *real : static_cast<double>(*whole);
  return number >= rule.lowest && number <= rule.highest ? std::nullopt : std::optional(rule.expected);
}

void check_rank_and_dtype(const Call& call, const OperandRule& rule, const Spec& spec) {
  const Spec own = unmapped(call, spec);
  const auto axes = std::ssize(axes_at_rank(rule, own.rank()));
  if (own.rank() < axes || (own.rank() > axes && !takes_leading(rule))) {
    const bool has_two_forms = rule.axes.find('?') != std::string::npos;
    throw InvalidArgument(call.op, ": ", rule.name, " is ", own, "; it must be ", shown(rule, kMaxRank),
                          has_two_forms ? " or " + shown(rule, 0) : "", rule.hint.empty() ? "" : way_out(rule));
  }
  const std::vector<DType> allowed = rule.dtype_of.empty() ? rule.dtypes : std::vector{call.input(rule.dtype_of).dtype};
  if (std::ranges::count(allowed, spec.dtype) != 0) return;
  // A cast would change what the bytes of fp8 mean, and a view what those of another format do.
  const bool is_bytes = spec.dtype == DType::kUint8 || spec.dtype == DType::kInt8;
  const char* advice = item_bytes(allowed[0]) != 1 ? "; cast it to "
                       : is_bytes                  ? "; view its bytes as "
                                                   : "; quantize to ";
  throw InvalidArgument(call.op, ": ", rule.name, " is ", own, advice,
                        allowed.size() > 2 ? "one of " + join(allowed) : join(allowed, " or "),
                        rule.dtype_of.empty() ? "" : ", the type of ", rule.dtype_of);
}

}  // namespace

std::vector<std::string> OperandRule::axis_names() const { return axes_at_rank(*this, kMaxRank); }

std::vector<std::string> axes_at_rank(const OperandRule& rule, int rank) {
  std::vector<std::string> axes;
  axes.reserve(4);
  for (const auto word : std::views::split(rule.axes, ' ')) {
    if (!word.empty() && word[0] != '.') axes.emplace_back(word.begin(), word.end());
  }
  if (std::ssize(axes) > rank) std::erase_if(axes, [](const std::string& axis) { return axis.ends_with('?'); });
  for (std::string& axis : axes) std::erase(axis, '?');
  return axes;
}

void check_attributes(const Call& call, const std::vector<AttributeRule>& rules) {
  for (const auto& [name, value] : call.attributes) {
    const auto rule = std::ranges::find(rules, name, &AttributeRule::name);
    if (rule == rules.end()) throw InvalidArgument(call.op, " has no attribute ", name, "; ", names_of(rules));
    if (const auto other = instead_of(value, *rule)) {
      throw InvalidArgument(call.op, ": ", name, " is ", show(value), "; pass ", *other);
    }
  }
}

Sizes::Sizes(const Call& call, const std::vector<OperandRule>& inputs, bool broadcasts, Guards& guards)
    : mapped_rank_(call.mapped_rank) {
  for (const auto& [name, spec] : call.inputs) {
    if (std::ranges::count(inputs, name, &OperandRule::name) == 0) {
      throw InvalidArgument(call.op, " has no operand ", name, "; ", names_of(inputs));
    }
  }
  std::vector<std::pair<const OperandRule*, Shape>> leading;
  for (const OperandRule& rule : inputs) {
    if (rule.optional && call.find(rule.name) == nullptr) continue;
    const Spec& spec = call.input(rule.name);
    check_rank_and_dtype(call, rule, spec);
    const auto axes = std::ssize(axes_at_rank(rule, spec.rank() - mapped_rank_));
    leading.emplace_back(&rule, Shape(spec.shape.begin(), spec.shape.end() - axes));
    if (leading.back().second.size() > leading_.size()) leading_ = leading.back().second;
  }
  for (const auto& [rule, dims] : leading) {
    const Spec& spec = call.input(rule->name);
    const auto message = [&, &rule = *rule] {
      return concat(rule.name, " is ", spec, ", whose leading dimensions must be those of the others",
                    broadcasts ? ", or 1" : "", "; it is read as ", shown(rule, kMaxRank));
    };
    if (!broadcasts && takes_leading(*rule) && dims.size() != leading_.size())
      throw InvalidArgument(call.op, ": ", message());
    for (int axis = 0; axis < std::ssize(dims); ++axis) {
      Expr& common = leading_[axis < mapped_rank_ ? axis : axis + leading_.size() - dims.size()];
      if (broadcasts && common.is(1)) common = dims[axis];
      if ((broadcasts && dims[axis].is(1)) || dims[axis].same_as(common)) continue;
      guards.require(dims[axis] == common, message(), {{"its size", dims[axis]}, {"theirs", common}});
    }
    bind(call, *rule, spec, guards);
  }
  for (const auto& [rule, dims] : leading) {
    if (rule->axes.find('?') == std::string::npos) continue;
    const Spec own = unmapped(call, call.input(rule->name));
    const std::vector<std::string> axes = rule->axis_names();
    if (own.rank() < std::ssize(axes) && std::ranges::all_of(axes, [&](const auto& axis) { return has(axis); })) {
      throw InvalidArgument(call.op, ": ", rule->name, " is ", own, "; it must be ", shown(*rule, kMaxRank),
                            ", like the others");
    }
  }
}

void Sizes::bind(const Call& call, const OperandRule& rule, const Spec& spec, Guards& guards) {
  const std::vector<std::string> axes = axes_at_rank(rule, spec.rank() - mapped_rank_);
  int axis = spec.rank() - static_cast<int>(axes.size());
  for (const std::string& name : axes) {
    const Expr& size = spec.dim(axis++);
    if (std::isdigit(name[0]) != 0) {
      guards.require(size == std::stoll(name), concat(rule.name, " is ", unmapped(call, spec), ", whose axis ",
                                                      axis - 1 - mapped_rank_, " must be ", name, way_out(rule)));
    } else if (const auto [first, is_new] = sizes_.emplace(name, size); is_new) {
      sources_[name] = rule.name;
    } else if (size.is_known() && first->second.is_known()) {
      if ((size == first->second).surely()) continue;
      throw InvalidArgument(call.op, ": ", sources_[name], " has ", name, "=", first->second, " but ", rule.name,
                            " has ", name, "=", size, way_out(rule));
    } else {
      guards.require(size == first->second,
                     concat(rule.name, " must have the ", name, " of ", sources_[name], way_out(rule)),
                     {{"its size", size}, {name, first->second}});
    }
  }
}

const Expr& Sizes::operator[](std::string_view axis) const {
  const auto found = sizes_.find(axis);
  if (found == sizes_.end()) throw Error("no input has the axis ", axis, ", and the op's check has not set it");
  return found->second;
}

Spec Sizes::spec_of(const OperandRule& output, const Call& call) const {
  Spec spec{{leading_.begin(), takes_leading(output) ? leading_.end() : leading_.begin() + mapped_rank_},
            output.dtype_of.empty() ? output.dtypes.at(0) : call.input(output.dtype_of).dtype};
  const std::vector<std::string> required = axes_at_rank(output, 0);
  for (const std::string& axis : output.axis_names()) {
    if (std::isdigit(axis[0]) != 0) {
      spec.shape.emplace_back(std::stoll(axis));
    } else if (has(axis) || std::ranges::count(required, axis) != 0) {
      spec.shape.push_back((*this)[axis]);
    }
  }
  return spec;
}

}  // namespace cubind
