// The typed entries of mxfp8.mla_q_projection.
#pragma once

#include "cubind/ops/matmul/shared/api.h"

namespace cubind::mxfp8 {

struct MlaOptions {
  BackendOptions backend{};
};

/// Takes x, w, cos and sin. Gives the rowwise data and scales, and then the colwise ones.
Operation mla_q_projection(Spec x, Spec w, Spec cos, Spec sin, const MlaOptions& options = {});
Operation mla_q_projection(Spec x, const QuantizedSpec& w, Spec cos, Spec sin, const MlaOptions& options = {});
Operation mla_q_projection(const QuantizedSpec& x, Spec w, Spec cos, Spec sin, const MlaOptions& options = {});
Operation mla_q_projection(const QuantizedSpec& x, const QuantizedSpec& w, Spec cos, Spec sin,
                           const MlaOptions& options = {});

}  // namespace cubind::mxfp8
