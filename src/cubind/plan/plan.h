// A Plan: the buffers, kernels and steps of one op, as plain data.
#pragma once

#include <array>
#include <deque>
#include <string>
#include <variant>
#include <vector>

#include "cubind/plan/argument.h"
#include "cubind/plan/guards.h"
#include "cubind/plan/kernel.h"

namespace cubind {

inline constexpr size_t kMaxBuffers = 1024;
inline constexpr size_t kMaxSteps = 4096;
inline constexpr size_t kMaxAlternatives = 4;
inline constexpr size_t kMaxPlanBytes = size_t{1} << 30;
/// CUDA's limit on all the arguments of one launch.
inline constexpr int64_t kMaxArgumentBytes = 32764;

struct Dim3 {
  Expr x = 1;
  Expr y = 1;
  Expr z = 1;

  [[nodiscard]] std::array<Expr, 3> all() const { return {x, y, z}; }
};

struct LaunchShape {
  Dim3 grid;  ///< In blocks. An empty grid launches nothing.
  Dim3 block;
  Dim3 cluster;
  Expr smem_bytes;
  bool programmatic = false;
};

struct Launch {
  Kernel kernel;
  Dim3 grid;
  Dim3 block;
  Dim3 cluster;
  Expr smem_bytes;  ///< Dynamic shared memory.
  /// Lets the kernel start before the previous one ends. It must then wait itself (griddepcontrol.wait).
  bool programmatic = false;
  std::vector<Argument> args;
};

struct FillStep {
  int buffer = 0;
  int64_t pattern_bytes = 1;  ///< 1, 2 or 4.
  uint32_t pattern = 0;
};

struct CopyStep {
  int to = 0;
  int from = 0;
};

struct LaunchStep {
  Kernel kernel;  ///< Without its parameters, which have been checked.
  LaunchShape shape;
  std::vector<PackedArgument> args;
};

/// Calls compiled host code that queues work of its own; see driver/host_function.h.
struct HostCallStep {
  /// A launcher takes only the last kind, and CuTe DSL's library only the others.
  using Argument = std::variant<Pointer, Expr, double, PackedArgument>;

  std::string name;
  std::shared_ptr<const Image> library;
  std::vector<Argument> args;  ///< After the stream.
};

using Step = std::variant<FillStep, CopyStep, LaunchStep, HostCallStep>;

/// Every method checks what it is given and throws InvalidArgument, so a Plan that exists is sound. What depends on
/// sizes that are not known yet becomes a guard.
class Plan {
 public:
  explicit Plan(std::string name) : guards_(std::move(name)) {}

  /// Add inputs, then outputs, then scratch. The references stay valid as long as the Plan.
  const Buffer& add_input(std::string name, Spec spec);
  const Buffer& add_output(std::string name, Spec spec, std::optional<int> alias = std::nullopt);
  /// Scratch holds garbage at the start of every run.
  const Buffer& add_scratch(std::string name, Spec spec);

  void require(const Condition& condition, std::string message, Guard::Values values = {}) {
    guards_.require(condition, std::move(message), std::move(values));
  }
  /// Pointers are aligned to their elements, vectors and tensor maps without this.
  void require_aligned(const Buffer& buffer, int64_t alignment_bytes);

  /// Sets every element. A value must repeat every four bytes or fewer, as 0 does for any type.
  void fill(const Buffer& buffer, const std::variant<Expr, double>& value);
  void copy(const Buffer& to, const Buffer& from);
  /// Checks the arguments against the kernel's declaration.
  void launch(const Launch& launch);
  /// The same for a host function from `Module::compile_launcher`, whose streams are left out of `args`.
  void call(const Kernel& launcher, const std::vector<Argument>& args);
  /// What the four methods above end in.
  void add_step(Step step);
  /// A Plan of the same inputs and outputs, to run instead on a stream whose SMs cannot hold this one's clusters. The
  /// first that fits is taken. Its scratch is allocated when it runs, so that other streams do not pay for it.
  void add_alternative(Plan alternative);

  [[nodiscard]] const std::string& name() const { return guards_.owner(); }
  [[nodiscard]] const std::deque<Buffer>& buffers() const { return buffers_; }
  [[nodiscard]] const Buffer& buffer(int index) const;
  [[nodiscard]] const Buffer& buffer(std::string_view name) const;
  /// Null if there is none of that name.
  [[nodiscard]] const Buffer* find(std::string_view name) const;
  [[nodiscard]] const std::vector<Step>& steps() const { return steps_; }
  [[nodiscard]] const std::vector<Plan>& alternatives() const { return alternatives_; }
  [[nodiscard]] const Guards& guards() const { return guards_; }
  Guards& guards() { return guards_; }

  /// Throws Unsupported if a kernel is for another architecture, and InvalidArgument if it needs more shared memory
  /// than the card has. Without bindings, sizes that are not known yet pass.
  void check_fits(const DeviceInfo& gpu, const Bindings* bindings = nullptr) const;

  /// A versioned format. It holds code, so trust it as you would a program.
  [[nodiscard]] std::string serialize() const;
  static Plan deserialize(std::string_view bytes);

 private:
  const Buffer& add_buffer(Buffer buffer);
  const Buffer& writable(int index, std::string_view step) const;
  void check(const FillStep& step);
  void check(const CopyStep& step);
  void check(const LaunchStep& step);
  void check(const HostCallStep& step);
  void check(const PackedArgument& argument, const std::string& where, int64_t& total_bytes);
  void check(const Pointer& pointer, const std::string& where, int64_t alignment_bytes);

  std::deque<Buffer> buffers_;
  Guards guards_;
  std::vector<Step> steps_;
  std::vector<Plan> alternatives_;
};

std::ostream& operator<<(std::ostream& stream, const Plan& plan);

}  // namespace cubind
