// What a host launcher's calls go through, by the linker's --wrap. Such code was written for a program of its own: it
// uses the default stream, where it would race with the caller's work, and it ends the process on an error.
#pragma once

#include <cuda_runtime.h>

#include <csetjmp>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace cubind_launcher {

struct Running {
  bool is_active;
  cudaStream_t stream;
  char failure[512];
  std::jmp_buf way_out;
};
static thread_local Running running;

/// Keeps the first.
inline void fail(const char* format, ...) {
  if (running.failure[0] != 0) return;
  va_list values;
  va_start(values, format);
  if (std::vsnprintf(running.failure, sizeof(running.failure), format, values) < 1) fail("it gave no reason");
  va_end(values);
}

inline cudaError_t note(cudaError_t status) {
  if (status != cudaSuccess) fail("%s (%s)", cudaGetErrorString(status), cudaGetErrorName(status));
  return status;
}

/// No destructor runs, as none would on the way out of the process.
inline void leave_if_running() {
  if (running.is_active) std::longjmp(running.way_out, 1);
}

inline cudaStream_t redirected(cudaStream_t stream) {
  const bool is_default = stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return running.is_active && is_default ? running.stream : stream;
}
inline cudaLaunchConfig_t redirected(cudaLaunchConfig_t config) {
  config.stream = redirected(config.stream);
  return config;
}

inline bool is_in_graph() {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (running.is_active) cudaStreamIsCapturing(running.stream, &status);
  return status != cudaStreamCaptureStatusNone;
}

/// A graph goes to host memory when it is replayed, and by then the launcher's variables are gone.
inline bool is_gone_at_replay(const void* memory) {
  cudaPointerAttributes found;
  return is_in_graph() && cudaPointerGetAttributes(&found, memory) == cudaSuccess &&
         found.type == cudaMemoryTypeUnregistered;
}

/// The source of a copy, or the same bytes in memory that is never freed. Graphs with equal bytes share it.
inline const void* lasting(const void* from, size_t bytes) {
  if (bytes == 0 || !is_gone_at_replay(from)) return from;
  struct Kept {
    const Kept* next;
    size_t bytes;
  };
  static thread_local const Kept* first;
  for (const Kept* kept = first; kept != nullptr; kept = kept->next) {
    if (kept->bytes == bytes && std::memcmp(kept + 1, from, bytes) == 0) return kept + 1;
  }
  auto* kept = static_cast<Kept*>(std::malloc(sizeof(Kept) + bytes));
  if (kept == nullptr) return nullptr;
  *kept = {first, bytes};
  first = kept;
  return std::memcpy(kept + 1, from, bytes);
}

inline void* lasting_target(void* to, size_t bytes) {
  if (bytes == 0 || !is_gone_at_replay(to)) return to;
  fail("it copies to pageable host memory while a CUDA graph is recorded; write to an output instead");
  leave_if_running();
  return nullptr;
}

/// The call would ruin the capture, or leave the graph with memory that is freed.
inline void refuse_in_graph(const char* call) {
  if (!is_in_graph()) return;
  // The linker keeps this text only if the launcher can get here, and `may_wait` looks for it.
  static const char kWhy[] = "which a CUDA graph cannot hold; take workspaces from plan.scratch, and do not wait";
  fail("it calls %s, %s", call, kWhy);
  leave_if_running();
}

/// Does a blocking call's work by its asynchronous twin, which `queue` calls on the default stream.
template <class Queue>
cudaError_t queue_and_wait(const char* call, Queue queue) {
  refuse_in_graph(call);
  const cudaError_t status = queue();
  return status != cudaSuccess ? status : cudaStreamSynchronize(nullptr);
}

}  // namespace cubind_launcher

// jit/launcher.cpp finds the names by this macro at the start of a line. `real` is the runtime's own function.
#define CUBIND_WRAP(name, parameters, ...)            \
  extern "C" cudaError_t __real_##name parameters;    \
  extern "C" cudaError_t __wrap_##name parameters {   \
    using namespace cubind_launcher;                  \
    [[maybe_unused]] const auto real = __real_##name; \
    __VA_ARGS__;                                      \
  }

// clang-format off
// A failed launch is noted here, because the launcher may clear the error and say nothing.
CUBIND_WRAP(__cudaLaunchKernel, (cudaKernel_t f, dim3 grid, dim3 block, void** args, size_t smem, cudaStream_t on),
            return note(real(f, grid, block, args, smem, redirected(on))))
CUBIND_WRAP(cudaLaunchKernel, (const void* f, dim3 grid, dim3 block, void** args, size_t smem, cudaStream_t on),
            return note(real(f, grid, block, args, smem, redirected(on))))
CUBIND_WRAP(cudaLaunchCooperativeKernel,
            (const void* f, dim3 grid, dim3 block, void** args, size_t smem, cudaStream_t on),
            return note(real(f, grid, block, args, smem, redirected(on))))
CUBIND_WRAP(cudaLaunchKernelExC, (const cudaLaunchConfig_t* config, const void* f, void** args),
            const cudaLaunchConfig_t moved = redirected(*config); return note(real(&moved, f, args)))
CUBIND_WRAP(cudaGraphLaunch, (cudaGraphExec_t graph, cudaStream_t on), return note(real(graph, redirected(on))))

CUBIND_WRAP(cudaMemsetAsync, (void* to, int value, size_t bytes, cudaStream_t on),
            return note(real(to, value, bytes, redirected(on))))
CUBIND_WRAP(cudaMemset2DAsync, (void* to, size_t pitch, int value, size_t width, size_t height, cudaStream_t on),
            return note(real(to, pitch, value, width, height, redirected(on))))
CUBIND_WRAP(cudaMemcpyAsync, (void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t on),
            return note(real(lasting_target(to, bytes), lasting(from, bytes), bytes, kind, redirected(on))))
CUBIND_WRAP(cudaMemcpy2DAsync, (void* to, size_t to_pitch, const void* from, size_t pitch, size_t width, size_t height,
                                cudaMemcpyKind kind, cudaStream_t on),
            const size_t bytes = height == 0 ? 0 : (height - 1) * pitch + width;
            return note(real(lasting_target(to, bytes), to_pitch, lasting(from, bytes), pitch, width, height, kind,
                             redirected(on))))
CUBIND_WRAP(cudaMemset3DAsync, (cudaPitchedPtr to, int value, cudaExtent extent, cudaStream_t on),
            return note(real(to, value, extent, redirected(on))))
CUBIND_WRAP(cudaMemcpy3DAsync, (const cudaMemcpy3DParms* copy, cudaStream_t on),
            if (copy->kind != cudaMemcpyDeviceToDevice) refuse_in_graph("cudaMemcpy3DAsync with the host");
            return note(real(copy, redirected(on))))
CUBIND_WRAP(cudaMemcpyPeerAsync, (void* to, int to_card, const void* from, int card, size_t bytes, cudaStream_t on),
            return note(real(to, to_card, from, card, bytes, redirected(on))))
CUBIND_WRAP(cudaMemcpyToSymbolAsync,
            (const void* to, const void* from, size_t bytes, size_t offset, cudaMemcpyKind kind, cudaStream_t on),
            return note(real(to, lasting(from, bytes), bytes, offset, kind, redirected(on))))
CUBIND_WRAP(cudaMemcpyFromSymbolAsync,
            (void* to, const void* from, size_t bytes, size_t offset, cudaMemcpyKind kind, cudaStream_t on),
            return note(real(lasting_target(to, bytes), from, bytes, offset, kind, redirected(on))))
// XLA nests what it records, and a nested graph may not allocate.
CUBIND_WRAP(cudaMallocAsync, (void** memory, size_t bytes, cudaStream_t on),
            refuse_in_graph("cudaMallocAsync"); return real(memory, bytes, redirected(on)))
CUBIND_WRAP(cudaFreeAsync, (void* memory, cudaStream_t on), return real(memory, redirected(on)))
CUBIND_WRAP(cudaEventRecord, (cudaEvent_t event, cudaStream_t on), return real(event, redirected(on)))
CUBIND_WRAP(cudaStreamWaitEvent, (cudaStream_t on, cudaEvent_t event, unsigned flags),
            return real(redirected(on), event, flags))

CUBIND_WRAP(cudaMemset, (void* to, int value, size_t bytes), return cudaMemsetAsync(to, value, bytes))
CUBIND_WRAP(cudaMemset2D, (void* to, size_t pitch, int value, size_t width, size_t height),
            return cudaMemset2DAsync(to, pitch, value, width, height))
CUBIND_WRAP(cudaMemset3D, (cudaPitchedPtr to, int value, cudaExtent extent), return cudaMemset3DAsync(to, value, extent))
CUBIND_WRAP(cudaMemcpy3D, (const cudaMemcpy3DParms* copy),
            const auto queue = [&] { return cudaMemcpy3DAsync(copy); };
            return copy->kind == cudaMemcpyDeviceToDevice ? queue() : queue_and_wait("cudaMemcpy3D", queue))
CUBIND_WRAP(cudaMemcpyPeer, (void* to, int to_card, const void* from, int card, size_t bytes),
            return cudaMemcpyPeerAsync(to, to_card, from, card, bytes))
CUBIND_WRAP(cudaMemcpy, (void* to, const void* from, size_t bytes, cudaMemcpyKind kind),
            const auto queue = [&] { return cudaMemcpyAsync(to, from, bytes, kind); };
            return kind == cudaMemcpyDeviceToDevice ? queue() : queue_and_wait("cudaMemcpy", queue))
CUBIND_WRAP(cudaMemcpy2D, (void* to, size_t to_pitch, const void* from, size_t pitch, size_t width, size_t height,
                           cudaMemcpyKind kind),
            const auto queue = [&] { return cudaMemcpy2DAsync(to, to_pitch, from, pitch, width, height, kind); };
            return kind == cudaMemcpyDeviceToDevice ? queue() : queue_and_wait("cudaMemcpy2D", queue))
CUBIND_WRAP(cudaMemcpyToSymbol, (const void* to, const void* from, size_t bytes, size_t offset, cudaMemcpyKind kind),
            const auto queue = [&] { return cudaMemcpyToSymbolAsync(to, from, bytes, offset, kind); };
            return kind == cudaMemcpyDeviceToDevice ? queue() : queue_and_wait("cudaMemcpyToSymbol", queue))
CUBIND_WRAP(cudaMemcpyFromSymbol, (void* to, const void* from, size_t bytes, size_t offset, cudaMemcpyKind kind),
            const auto queue = [&] { return cudaMemcpyFromSymbolAsync(to, from, bytes, offset, kind); };
            return kind == cudaMemcpyDeviceToDevice ? queue() : queue_and_wait("cudaMemcpyFromSymbol", queue))

CUBIND_WRAP(cudaStreamSynchronize, (cudaStream_t on),
            refuse_in_graph("cudaStreamSynchronize"); return note(real(redirected(on))))
CUBIND_WRAP(cudaDeviceSynchronize, (), refuse_in_graph("cudaDeviceSynchronize"); return note(real()))
CUBIND_WRAP(cudaMalloc, (void** memory, size_t bytes), refuse_in_graph("cudaMalloc"); return real(memory, bytes))
CUBIND_WRAP(cudaFree, (void* memory), refuse_in_graph("cudaFree"); return real(memory))
CUBIND_WRAP(cudaDeviceReset, (),
            fail("it calls cudaDeviceReset, which would free the caller's arrays"); return cudaErrorNotPermitted)
// clang-format on

extern "C" {
void __real_exit(int status);
void __real_abort();
void __real___assert_fail(const char* condition, const char* file, unsigned line, const char* function);

void __wrap_exit(int status) {
  cubind_launcher::fail("it called exit(%d)", status);
  cubind_launcher::leave_if_running();
  __real_exit(status);
}
void __wrap_abort() {
  cubind_launcher::fail("it called abort()");
  cubind_launcher::leave_if_running();
  __real_abort();
}
void __wrap___assert_fail(const char* condition, const char* file, unsigned line, const char* function) {
  cubind_launcher::fail("the assertion %s of %s does not hold", condition, function);
  cubind_launcher::leave_if_running();
  __real___assert_fail(condition, file, line, function);
}
}
