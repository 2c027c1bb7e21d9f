// Runs PTX kernels on the host, and finds their faults. It needs no driver.
#pragma once

#include <memory>
#include <string>

#include "cubind/base/error.h"
#include "cubind/driver/stream.h"

namespace cubind::emulator {

struct Options {
  /// Decides the order of a cluster's warps, and when their asynchronous operations finish.
  uint64_t seed = 0;
  /// Whether to look for races, missing fences and reads of unwritten shared memory. Other faults are always found.
  bool check_races = true;
  /// A launch is stopped when the warps of one block, or of one cluster, have run this many instructions.
  int64_t max_instructions = int64_t{1} << 27;
};

/// A kernel has done what is undefined on a GPU. The message has the source line, the threads and the address.
class KernelFault : public Error {
 public:
  enum class Kind : uint8_t {
    kOutOfBounds,
    kMisaligned,
    kWritesInput,
    kUnwrittenRead,
    kRace,
    kMissingProxyFence,
    kWgmmaInFlight,
    kDeadlock,
    kNeverEnds,
    kTrap,    ///< Also a failed assert.
    kMisuse,  ///< An operand that the instruction does not allow, such as a barrier that nobody initialized.
  };

  KernelFault(Kind kind, std::string_view message, std::string buffer = {})
      : Error(message), kind(kind), buffer(std::move(buffer)) {}

  Kind kind;
  std::string buffer;  ///< The name given to Gpu::map, if the address is in or near one.
};

/// "out of bounds", "data race" and so on.
std::string_view name_of(KernelFault::Kind kind);

struct Program;

/// Decodes a kernel, which then stays for the life of the process, with its module's variables. Throws Unsupported for
/// an image that is not PTX or an unknown instruction, and InvalidArgument for damaged text.
const Program& load(const Kernel& kernel);

/// One emulated GPU, whose memory is the buffers that it is given. Each call finishes its work before it returns, and
/// throws KernelFault for the first fault. One thread at a time may use it.
class Gpu {
 public:
  Gpu(DeviceInfo info, Options options);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  /// Gives host memory a device address, which is aligned to 256 bytes and far from every other buffer's. The other
  /// methods and the kernels' arguments take such addresses.
  void* map(std::string name, void* host, int64_t bytes, bool is_writable);

  void fill(void* to, int64_t bytes, uint32_t pattern, int64_t pattern_bytes);
  void copy(void* to, const void* from, int64_t bytes);
  /// Writes kTensorMapBytes to the host memory at `to`.
  static void encode_tensor_map(void* to, const TensorMapSizes& map, void* base);
  /// The most blocks of this launch that one SM holds at once, by its threads and its shared memory.
  [[nodiscard]] int64_t resident_blocks_per_sm(const Program& program, const LaunchSizes& sizes) const;
  /// `args` is as for the driver. What the kernel prints goes to the standard output.
  void launch(const Program& program, const LaunchSizes& sizes, void** args);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace cubind::emulator
