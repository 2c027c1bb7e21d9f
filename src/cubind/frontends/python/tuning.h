// The bindings of the tuner.
#pragma once

#include "cubind/frontends/python/casters.h"

namespace cubind::python {

void bind_tuning(nb::module_& module);

}  // namespace cubind::python
