// Follows a user's source under nvcc, and makes one of its host functions the entry of a library.
#pragma once

#include <cstring>
#include <exception>
#include <type_traits>

#include "cubind/jit/launcher/guards.cuh"

/// Never launched. Its symbol and its PTX describe the function's parameters.
template <class... Parameters>
__global__ void cubind_parameters(Parameters...) {}

extern const void* const cubind_described;

namespace cubind_launcher {

template <class... Types>
struct List {};

/// The parameters that a Plan passes, which are all but the streams.
template <class Kept, class... Rest>
struct WithoutStreams;
template <class... Kept>
struct WithoutStreams<List<Kept...>> {
  using Passed = void(Kept...);
  static void* kernel() { return reinterpret_cast<void*>(cubind_parameters<Kept...>); }
};
template <class... Kept, class Next, class... Rest>
struct WithoutStreams<List<Kept...>, Next, Rest...>
    : WithoutStreams<
          typename std::conditional<std::is_same<Next, cudaStream_t>::value, List<Kept...>, List<Kept..., Next>>::type,
          Rest...> {};

template <class Result>
void check_result(Result result) {
  if constexpr (std::is_same_v<Result, cudaError_t>) {
    note(result);
  } else if constexpr (std::is_same_v<Result, bool>) {
    if (!result) fail("it returned false");
  } else if constexpr (std::is_enum_v<Result> || std::is_integral_v<Result>) {
    if (result != Result{}) fail("it returned the status %lld", static_cast<long long>(result));
  }
}

/// Copies one argument after the other out of the Plan's bytes, which are not aligned, and then calls.
template <class Function, class... Values>
void unpack(Function* function, void**, List<>, Values&... values) {
  if constexpr (std::is_void_v<decltype(function(values...))>) {
    function(values...);
  } else {
    check_result(function(values...));
  }
}
template <class Function, class Next, class... Rest, class... Values>
void unpack(Function* function, void** arguments, List<Next, Rest...>, Values&... values) {
  static_assert(std::is_trivially_copyable_v<Next>, "a launcher takes pointers, numbers, streams and plain structs");
  constexpr bool kIsStream = std::is_same_v<Next, cudaStream_t>;
  alignas(Next) unsigned char bytes[sizeof(Next)];
  std::memcpy(bytes, kIsStream ? &running.stream : *arguments, sizeof(Next));
  unpack(function, arguments + !kIsStream, List<Rest...>{}, values..., *reinterpret_cast<Next*>(bytes));
}

template <class Function>
struct Signature;
template <class Result, class... Parameters, bool kNoexcept>
struct Signature<Result(Parameters...) noexcept(kNoexcept)> : WithoutStreams<List<>, std::decay_t<Parameters>...> {
  using All = List<std::decay_t<Parameters>...>;
};

/// Null, or why it has failed. The text lasts until this thread's next call.
template <class Function>
const char* launch(Function* function, cudaStream_t stream, void** arguments) {
  static_cast<void>(cudaGetLastError());
  running.stream = stream;
  running.failure[0] = 0;
  running.is_active = true;
  if (setjmp(running.way_out) == 0) {
    try {
      unpack(function, arguments, typename Signature<Function>::All{});
    } catch (const std::exception& error) {
      fail("%s", error.what());
    } catch (...) {
      fail("it threw an exception");
    }
  }
  running.is_active = false;
  note(cudaGetLastError());
  return running.failure[0] != 0 ? running.failure : nullptr;
}

}  // namespace cubind_launcher

// driver/host_function.cpp calls these two, also in the libraries of saved Plans.

/// Starts the library's own copy of CUDA's runtime, which a first call might otherwise do during a stream capture.
extern "C" __attribute__((visibility("default"))) void cubind_start() {
  cudaFuncAttributes ignored;
  static_cast<void>(cudaFuncGetAttributes(&ignored, cubind_described));
}

#define CUBIND_EXPORT_LAUNCHER(...)                                                                                   \
  const void* const cubind_described = cubind_launcher::Signature<decltype(__VA_ARGS__)>::kernel();                   \
  extern "C" __attribute__((visibility("default"))) const char* cubind_launch(void* stream, void** arguments) {       \
    return cubind_launcher::launch<decltype(__VA_ARGS__)>(__VA_ARGS__, static_cast<cudaStream_t>(stream), arguments); \
  }
