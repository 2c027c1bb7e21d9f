// What every card demands of a launch, stated as guards so that a message can show the value.
#pragma once

#include "cubind/plan/plan.h"

namespace cubind {

void require_launch_shape(Guards& guards, const Kernel& kernel, const LaunchShape& shape);
void require_scalar(Guards& guards, const Scalar& scalar, const std::string& where);
void require_tensor_map(Guards& guards, const TensorMap& map, const Buffer& buffer, const std::string& where);

}  // namespace cubind
