#include "cubind/plan/spec.h"

#include "cubind/base/error.h"

namespace cubind {

const Expr& Spec::dim(int axis) const {
  if (axis < -rank() || axis >= rank()) throw InvalidArgument("a tensor of ", *this, " has no axis ", axis);
  return shape[axis < 0 ? axis + rank() : axis];
}

Expr Spec::size() const { return product(shape); }

Expr product(std::span<const Expr> dims) {
  Expr result = 1;
  for (const Expr& dim : dims) result = result * dim;
  return result;
}

std::ostream& operator<<(std::ostream& stream, const Spec& spec) {
  return stream << spec.dtype << "[" << join(spec.shape) << "]";
}

}  // namespace cubind
