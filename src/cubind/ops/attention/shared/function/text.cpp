#include "cubind/ops/attention/shared/function/text.h"

#include <array>
#include <charconv>
#include <limits>

#include "cubind/base/error.h"

namespace cubind::attention::ir {
namespace {

constexpr std::string_view kVersion = "v1";

/// Removes and gives the text before the first separator.
std::string_view take(std::string_view& text, char separator) {
  const std::string_view part = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(part.size() + 1, text.size()));
  return part;
}

int32_t take_number(std::string_view& words, int64_t lowest, int64_t highest) {
  const std::string_view word = take(words, ' ');
  int32_t number = 0;
  const auto [end, error] = std::from_chars(word.begin(), word.end(), number);
  if (error != std::errc() || end != word.end() || number < lowest || number > highest) {
    throw InvalidArgument("\"", word.substr(0, 20), "\" is no number from ", lowest, " to ", highest);
  }
  return number;
}

Type take_type(std::string_view& words) {
  const std::string_view word = take(words, ' ');
  for (const Type type : {Type::kBool, Type::kInt, Type::kFloat, Type::kLong}) {
    if (word == name_of(type)) return type;
  }
  throw InvalidArgument("\"", word.substr(0, 20), "\" is no type");
}

void expect_end(std::string_view words) {
  if (!words.empty()) throw InvalidArgument("\"", words.substr(0, 20), "\" is left over");
}

std::vector<ArrayType> take_arrays(std::string_view& text) {
  if (const std::string_view version = take(text, ';'); version != kVersion) {
    throw InvalidArgument("it starts with \"", version.substr(0, 20), "\", and this release reads \"", kVersion,
                          "\"; upgrade cubind if a later one wrote it");
  }
  std::vector<ArrayType> arrays;
  while (text.starts_with("array ")) {
    if (arrays.size() == kMaxCaptured) throw InvalidArgument("it reads more than ", kMaxCaptured, " arrays");
    std::string_view words = take(text, ';');
    take(words, ' ');
    arrays.push_back({.type = take_type(words), .rank = take_number(words, 0, kMaxIndices)});
    expect_end(words);
  }
  return arrays;
}

Id parse_node(Program& program, std::string_view words, const Arguments& arguments, std::span<const ArrayType> arrays,
              std::span<const Id> earlier) {
  const std::string_view name = take(words, ' ');
  const std::optional<Kind> kind = kind_named(name);
  if (!kind) throw InvalidArgument("\"", name.substr(0, 20), "\" is no operation");
  if (kind == Kind::kConstant) {
    using Ints = std::numeric_limits<int32_t>;
    const Type type = take_type(words);
    const int32_t bits = take_number(words, Ints::min(), Ints::max());
    expect_end(words);
    return program.constant(type, bits);
  }
  if (kind <= Kind::kKey) {
    expect_end(words);
    const std::array leaves = {kNone, arguments.score, arguments.batch, arguments.head, arguments.query, arguments.key};
    const Id leaf = leaves.at(static_cast<size_t>(*kind));
    if (leaf == kNone) throw InvalidArgument("a mask has no score");
    return leaf;
  }
  const int array = kind == Kind::kLoad ? take_number(words, 0, std::ssize(arrays) - 1) : 0;
  std::vector<Id> operands;
  while (!words.empty()) operands.push_back(earlier[take_number(words, 0, std::ssize(earlier) - 1)]);
  if (kind != Kind::kLoad) return program.apply(*kind, std::move(operands));
  if (std::ssize(operands) != arrays[array].rank) {
    throw InvalidArgument("array ", array, " has ", arrays[array].rank, " axes, and gets ", operands.size(),
                          " indices");
  }
  return program.load(arguments.first_array + array, arrays[array].type, operands);
}

}  // namespace

std::vector<ArrayType> arrays_of(std::string_view text) { return take_arrays(text); }

Id parse_into(Program& program, std::string_view text, const Arguments& arguments) {
  const std::vector<ArrayType> arrays = take_arrays(text);
  std::vector<Id> ids;
  while (!text.empty()) {
    if (ids.size() == kMaxNodes) throw InvalidArgument("it has more than ", kMaxNodes, " operations");
    ids.push_back(parse_node(program, take(text, ';'), arguments, arrays, ids));
  }
  if (ids.empty()) throw InvalidArgument("it has no result");
  return ids.back();
}

}  // namespace cubind::attention::ir
