// The stored form of one function. docs/internals/functions.md describes it.
#pragma once

#include "cubind/ops/attention/shared/function/program.h"

namespace cubind::attention::ir {

struct ArrayType {
  Type type;
  int rank;
};

/// What stands for a function's arguments. A mask has no score.
struct Arguments {
  Id score, batch, head, query, key;
  int first_array = 0;
};

/// Both throw InvalidArgument for a text that is not sound. The first reads only as far as it has to.
std::vector<ArrayType> arrays_of(std::string_view text);
/// Adds the function's nodes, and gives its result.
Id parse_into(Program& program, std::string_view text, const Arguments& arguments);

}  // namespace cubind::attention::ir
