#include "cubind/dispatch/op_signature.h"

#include <algorithm>
#include <cctype>

#include "cubind/base/error.h"

namespace cubind {
namespace {

constexpr std::string_view kEllipsis = "...";
constexpr std::string_view kSum = "sum(...)";
constexpr size_t kMaxDigits = 18;

bool is_number(std::string_view word) {
  return word.size() <= kMaxDigits && std::ranges::all_of(word, [](char c) { return c >= '0' && c <= '9'; });
}

bool is_name(std::string_view word) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !is_number(word.substr(0, 1)) && std::ranges::all_of(word, allowed);
}

}  // namespace

OpSignature::OpSignature(std::string op, std::string text) : op_(std::move(op)), text_(std::move(text)) {
  const size_t arrow = text_.find("->");
  if (arrow == std::string::npos) refuse("it has no ->");
  inputs_ = parse_side(std::string_view(text_).substr(0, arrow));
  outputs_ = parse_side(std::string_view(text_).substr(arrow + 2));
  check_leading();
}

void OpSignature::check_leading() const {
  if (std::ranges::any_of(inputs_, &Term::summed)) refuse("only an output can have sum(...)");
  const bool batched = is_batched();
  if (std::ranges::any_of(outputs_, [&](const Term& term) { return (term.batched || term.summed) != batched; })) {
    refuse(batched ? "entries under ... are independent, so every output needs ... too, or sum(...) if it adds them up"
                   : "an output has ..., but no input has");
  }
}

OpSignature OpSignature::select(const std::vector<int>& inputs, const std::vector<int>& outputs) const {
  OpSignature selected = *this;
  selected.inputs_.clear();
  selected.outputs_.clear();
  for (const int at : inputs) selected.inputs_.push_back(inputs_.at(at));
  for (const int at : outputs) selected.outputs_.push_back(outputs_.at(at));
  selected.check_leading();
  return selected;
}

bool OpSignature::is_batched() const { return std::ranges::any_of(inputs_, &Term::batched); }

bool OpSignature::has_sums() const { return std::ranges::any_of(outputs_, &Term::summed); }

void OpSignature::refuse(std::string_view why) const {
  throw InvalidArgument(op_, ": signature is \"", text_, "\", but ", why, "; write it as in \"... n, n -> ... n\"");
}

std::vector<OpSignature::Term> OpSignature::parse_side(std::string_view side) const {
  std::vector<Term> terms;
  for (size_t start = 0; start <= side.size();) {
    const size_t end = std::min(side.find(',', start), side.size());
    const std::string_view text = trim(side.substr(start, end - start));
    Term& term = terms.emplace_back(Term{.batched = text.starts_with(kEllipsis), .summed = text.starts_with(kSum)});
    const size_t leading = term.batched ? kEllipsis.size() : 0;
    std::istringstream words(std::string(text.substr(term.summed ? kSum.size() : leading)));
    for (std::string word; words >> word;) {
      if (word == kEllipsis || word == kSum) refuse(word + " must come first in its operand");
      if (!is_name(word) && !is_number(word)) refuse(concat("\"", word, "\" is neither a name nor a size"));
      term.dims.push_back(word);
    }
    start = end + 1;
  }
  return terms;
}

void OpSignature::check(const std::vector<Operand>& inputs, const std::vector<Operand>& outputs, Guards& guards) const {
  const std::string signature = concat("the signature \"", text_, "\"");
  Call all{.op = op_};
  std::vector<OperandRule> rules;
  const auto add = [&](const std::vector<Term>& terms, const std::vector<Operand>& operands, std::string_view role) {
    if (terms.size() != operands.size()) {
      throw InvalidArgument(op_, ": ", signature, " has ", terms.size(), " ", role, ", but there are ",
                            operands.size());
    }
    for (size_t at = 0; at < terms.size(); ++at) {
      if (terms[at].summed && operands[at].spec.dtype == DType::kBool) {
        throw InvalidArgument(op_, ": ", signature, " sums ", operands[at].name, ", which is bool; make it a number");
      }
      all.inputs.push_back(operands[at]);
      rules.push_back({.name = operands[at].name,
                       .axes = concat(terms[at].batched ? "... " : "", join(terms[at].dims, " ")),
                       .dtypes = {operands[at].spec.dtype},
                       .hint = "see " + signature});
    }
  };
  add(inputs_, inputs, "inputs");
  if (!outputs.empty()) add(outputs_, outputs, "outputs");
  static_cast<void>(Sizes(all, rules, false, guards));
}

std::vector<Split> OpSignature::splits(const std::vector<Operand>& inputs) const {
  const auto batched = std::ranges::find_if(inputs_, &Term::batched);
  if (batched == inputs_.end()) return {};
  std::vector<Split> splits;
  const Spec& first = inputs.at(batched - inputs_.begin()).spec;
  for (int axis = 0; axis < first.rank() - static_cast<int>(batched->dims.size()); ++axis) {
    if ((first.dim(axis) <= 1).surely()) continue;
    Split& split = splits.emplace_back(Split{.parts = first.dim(axis)});
    for (const Term& term : inputs_) split.axes.push_back(term.batched ? axis : kShared);
    for (const Term& term : outputs_) split.axes.push_back(term.batched ? axis : kShared);
  }
  return splits;
}

std::vector<int> OpSignature::shared_inputs() const {
  std::vector<int> positions;
  for (size_t at = 0; at < inputs_.size(); ++at) {
    if (!inputs_[at].batched) positions.push_back(static_cast<int>(at));
  }
  return positions;
}

}  // namespace cubind
