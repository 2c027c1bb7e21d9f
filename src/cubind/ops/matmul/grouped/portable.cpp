// The grouped products on any card.
#include "cubind/base/error.h"
#include "cubind/ops/matmul/grouped/products.h"

namespace cubind::grouped {

Launch portable_product(const Product& /*product*/, const DeviceInfo& /*gpu*/) {
  throw Unsupported("the grouped products have no portable kernel");
}

}  // namespace cubind::grouped
