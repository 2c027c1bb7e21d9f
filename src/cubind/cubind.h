// The one public header of cubind. docs/interface.md lists the names that are promised; the headers below may move.
#pragma once

// IWYU pragma: begin_exports
#include "cubind/base/error.h"
#include "cubind/dispatch/operation.h"
#include "cubind/jit/module.h"
#include "cubind/ops/attention/gather/api.h"
#include "cubind/ops/attention/indexer/api.h"
#include "cubind/ops/attention/lists/api.h"
#include "cubind/ops/attention/merge/api.h"
#include "cubind/ops/attention/paged/api.h"
#include "cubind/ops/attention/sparse/api.h"
#include "cubind/ops/attention/write_pages/api.h"
#include "cubind/ops/cast/api.h"
#include "cubind/ops/matmul/fp8/api.h"
#include "cubind/ops/matmul/grouped/api.h"
#include "cubind/ops/matmul/mxfp8/api.h"
#include "cubind/ops/matmul/projection/api.h"
#include "cubind/plan/plan_file.h"
#include "cubind/runtime/device_array.h"
#include "cubind/runtime/emulated_plan.h"
#include "cubind/runtime/executable.h"
// IWYU pragma: end_exports
