// The functions that the driver gives to kernels: those behind printf and assert.
#pragma once

#include "cubind/emulator/program.h"

namespace cubind::emulator {

/// The rows have the addresses of the call's parameters. Throws Unsupported for any other function.
Action system_call(std::string_view name, const std::vector<Row>& results, const std::vector<Row>& arguments);

}  // namespace cubind::emulator
