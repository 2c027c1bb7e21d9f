// Warnings that planning would otherwise repeat for every call.
#pragma once

#include "cubind/dispatch/fallback.h"

namespace cubind {

/// Does nothing if this process has warned under that key before.
void warn_once(const std::string& key, const std::string& message, const WarningSink& warn);

}  // namespace cubind
