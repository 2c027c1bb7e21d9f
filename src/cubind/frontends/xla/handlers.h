// The XLA custom calls that all ops share. They run a Plan on a GPU or in the emulator, or a library op on the CPU.
// All take the attribute "partition": a serialized Partition if the call is rearranged for sharding, or else empty.
#pragma once

#include <string_view>
#include <utility>

namespace cubind::xla_ffi {

/// What a framework registers. The stages are XLA_FFI_Handler pointers; `instantiate` may be null.
struct Target {
  /// It ends in the version of the call's attributes, because exported programs store it.
  std::string_view name;
  void* instantiate;
  void* execute;
};

/// Takes the attribute "plan", a serialized Plan. The results are its outputs, then its scratch.
Target gpu_target();

/// The same, but XLA never records it in a graph, so its host code runs each time.
Target unrecorded_gpu_target();

/// Takes the attribute "call", a serialized Call.
Target cpu_target();

/// Takes the attributes "plan", and "emulation" as Emulation::parse does. The results are only the Plan's outputs.
Target emulator_target();

/// The major and minor version of the FFI's headers at the time of building. An older XLA refuses the handlers.
std::pair<int, int> api_version();

}  // namespace cubind::xla_ffi
