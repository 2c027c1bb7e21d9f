// Which weights dropout keeps.
#pragma once

#include "cubind/ops/attention/shared/function/text.h"

namespace cubind::attention::ir {

/// A hash of the seed and the positions alone, so all backends, tiles and passes agree on it.
Id is_kept(Program& program, Id seed, const Arguments& positions, double rate);

}  // namespace cubind::attention::ir
