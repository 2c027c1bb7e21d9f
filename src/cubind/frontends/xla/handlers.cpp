#include "cubind/frontends/xla/handlers.h"

#include <cstring>
#include <shared_mutex>

#include "cubind/base/error.h"
#include "cubind/base/hash.h"
#include "cubind/dispatch/dispatch.h"
#include "cubind/dispatch/partition.h"
#include "cubind/jit/module.h"
#include "cubind/runtime/emulated_plan.h"
#include "cubind/runtime/executable.h"
#include "xla/ffi/api/ffi.h"

namespace cubind::xla_ffi {
namespace {

namespace ffi = xla::ffi;

/// No exception may reach XLA.
template <class Body>
ffi::Error guarded(const Body& body) noexcept {
  try {
    body();
    return ffi::Error::Success();
  } catch (const InvalidArgument& error) {
    return ffi::Error::InvalidArgument(error.what());
  } catch (const KernelFault& fault) {  // XLA carries only text, from which _adapters/jax/faults.py remakes it.
    return ffi::Error::Internal(
        concat("cubind.KernelFault(", name_of(fault.kind), ", ", fault.buffer, "): ", fault.what()));
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

/// Parses a Plan once, and finds it by its checksum after that. Call sites share it, and it stays for good, as its
/// kernels do. XLA's own state for a call site would need a registered type, and jaxlib fails to start its CPU backend
/// if such a handler was registered first, as ours are on import.
const Executable& executable_of(std::string_view plan) {
  struct Table {
    std::shared_mutex mutex;
    std::map<std::string, Executable, std::less<>> by_checksum;
  };
  static auto* table = new Table;
  const std::string_view checksum = plan.substr(plan.size() - std::min(plan.size(), kDigestBytes));
  {
    const std::shared_lock lock(table->mutex);
    if (const auto found = table->by_checksum.find(checksum); found != table->by_checksum.end()) return found->second;
  }
  Plan parsed = Plan::deserialize(plan);
  const std::scoped_lock lock(table->mutex);
  return table->by_checksum.try_emplace(std::string(checksum), std::move(parsed)).first->second;
}

DType dtype_of(ffi::DataType type) {
  switch (type) {
    case ffi::DataType::PRED: return DType::kBool;
    case ffi::DataType::S8: return DType::kInt8;
    case ffi::DataType::U8: return DType::kUint8;
    case ffi::DataType::S16: return DType::kInt16;
    case ffi::DataType::U16: return DType::kUint16;
    case ffi::DataType::S32: return DType::kInt32;
    case ffi::DataType::U32: return DType::kUint32;
    case ffi::DataType::S64: return DType::kInt64;
    case ffi::DataType::U64: return DType::kUint64;
    case ffi::DataType::F16: return DType::kFloat16;
    case ffi::DataType::BF16: return DType::kBfloat16;
    case ffi::DataType::F32: return DType::kFloat32;
    case ffi::DataType::F64: return DType::kFloat64;
    case ffi::DataType::C64: return DType::kComplex64;
    case ffi::DataType::C128: return DType::kComplex128;
    case ffi::DataType::F8E4M3FN: return DType::kFloat8E4m3;
    case ffi::DataType::F8E5M2: return DType::kFloat8E5m2;
    case ffi::DataType::F8E8M0FNU: return DType::kFloat8E8m0;
    default: throw InvalidArgument("XLA's element type ", static_cast<int>(type), " is not supported");
  }
}

struct Operands {
  std::span<const Tensor> tensors;  ///< Valid until this thread's next call.
  std::vector<Partition::Unwritten> unwritten;
};

Operands operands_of(std::string_view partition, const ffi::RemainingArgs& inputs, const ffi::RemainingRets& results) {
  thread_local std::vector<Tensor> tensors;
  tensors.clear();
  const auto add = [](const ffi::AnyBuffer& buffer) {
    const auto dims = buffer.dimensions();
    tensors.push_back({buffer.untyped_data(), dtype_of(buffer.element_type()), {dims.begin(), dims.size()}});
  };
  for (size_t index = 0; index < inputs.size(); ++index) add(inputs.get<ffi::AnyBuffer>(index).value());
  for (size_t index = 0; index < results.size(); ++index) add(*results.get<ffi::AnyBuffer>(index).value());
  if (partition.empty()) return {.tensors = tensors};
  thread_local std::vector<std::vector<int64_t>> shapes;
  return {tensors, Partition::deserialize(partition).restore(tensors, inputs.size(), shapes)};
}

/// XLA refuses a recorded call that has queued nothing.
void queue_nothing(int device, Stream stream) {
  static const Executable* const nothing = [] {
    const Module module =
        Module::from_ptx(".version 8.0\n.target sm_75\n.address_size 64\n.visible .entry cubind_nothing() { ret; }\n");
    Plan plan("nothing");
    plan.launch({.kernel = module.compile("cubind_nothing", {.sm = 75}).kernel()});
    return new Executable(std::move(plan));
  }();
  nothing->launch(device, stream, {});
}

// XLA calls this once for each call site, before any execution: loading a kernel in the middle of one could wait on a
// collective that waits for us. Its stage "initialize" knows the device, but adds 0.4 us to every replay.
ffi::Error instantiate_gpu(std::string_view plan, std::string_view /*partition*/) {
  return guarded([&] {
    const Executable& executable = executable_of(plan);
    if (why_no_gpu()) return;
    for (const int device : devices_in_use()) {
      // The program may never run on this device. If it does, the launch reports the fault.
      static_cast<void>(guarded([&] { executable.prepare(device); }));
    }
  });
}

ffi::Error execute_gpu(Stream stream, int32_t device, std::string_view plan, std::string_view partition,
                       ffi::RemainingArgs inputs, ffi::RemainingRets results) {
  return guarded([&] {
    const auto [tensors, unwritten] = operands_of(partition, inputs, results);
    for (const auto& [data, bytes] : unwritten) {
      const DeviceScope scope(device, DeviceScope::Which::kCallers);
      queue_fill(stream, data, bytes, 0, 1);
    }
    if (!executable_of(plan).launch_disjoint(device, stream, tensors)) queue_nothing(device, stream);
  });
}

ffi::Error execute_cpu(std::string_view call, std::string_view partition, ffi::RemainingArgs inputs,
                       ffi::RemainingRets results) {
  return guarded([&] {
    const auto [tensors, unwritten] = operands_of(partition, inputs, results);
    for (const auto& [data, bytes] : unwritten) std::memset(data, 0, bytes);
    run_on_cpu(Call::deserialize(call), tensors);
  });
}

auto instantiate_binding() {
  return ffi::Ffi::BindInstantiate().Attr<std::string_view>("plan").Attr<std::string_view>("partition");
}

auto execute_binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<Stream>>()
      .Ctx<ffi::DeviceOrdinal>()
      .Attr<std::string_view>("plan")
      .Attr<std::string_view>("partition")
      .RemainingArgs()
      .RemainingRets();
}

ffi::Error execute_emulated(std::string_view plan, std::string_view emulation, std::string_view partition,
                            ffi::RemainingArgs inputs, ffi::RemainingRets results) {
  return guarded([&] {
    const EmulatedPlan emulated(executable_of(plan).plan(), Emulation::parse(emulation).value_or(Emulation{}));
    const auto [tensors, unwritten] = operands_of(partition, inputs, results);
    for (const auto& [data, bytes] : unwritten) std::memset(data, 0, bytes);
    emulated.run_into_fresh_outputs(tensors);
  });
}

// The trait sits in each stage's own metadata, which is where XLA reads it.
XLA_FFI_DEFINE_HANDLER(kInstantiateGpu, instantiate_gpu, instantiate_binding(), {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kExecuteGpu, execute_gpu, execute_binding(), {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kInstantiateUnrecorded, instantiate_gpu, instantiate_binding());
XLA_FFI_DEFINE_HANDLER(kExecuteUnrecorded, execute_gpu, execute_binding());
XLA_FFI_DEFINE_HANDLER(kExecuteCpu, execute_cpu,
                       ffi::Ffi::Bind()
                           .Attr<std::string_view>("call")
                           .Attr<std::string_view>("partition")
                           .RemainingArgs()
                           .RemainingRets());
XLA_FFI_DEFINE_HANDLER(kExecuteEmulated, execute_emulated,
                       ffi::Ffi::Bind()
                           .Attr<std::string_view>("plan")
                           .Attr<std::string_view>("emulation")
                           .Attr<std::string_view>("partition")
                           .RemainingArgs()
                           .RemainingRets());

void* erased(XLA_FFI_Handler* handler) { return reinterpret_cast<void*>(handler); }

}  // namespace

Target gpu_target() { return {"cubind_plan_v1", erased(kInstantiateGpu), erased(kExecuteGpu)}; }

Target unrecorded_gpu_target() {
  return {"cubind_unrecorded_plan_v1", erased(kInstantiateUnrecorded), erased(kExecuteUnrecorded)};
}

Target cpu_target() { return {"cubind_cpu_v1", nullptr, erased(kExecuteCpu)}; }

Target emulator_target() { return {"cubind_emulated_v1", nullptr, erased(kExecuteEmulated)}; }

std::pair<int, int> api_version() { return {XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR}; }

}  // namespace cubind::xla_ffi
