// A kernel that is ready to run: its instructions, and those of the functions that it can call.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <vector>

#include "cubind/base/fork.h"
#include "cubind/emulator/addresses.h"
#include "cubind/emulator/syntax.h"

namespace cubind::emulator {

class Warp;

/// A register, as 32 values of 64 bits. Constants, addresses and special registers have rows too.
enum class Row : uint32_t {};

struct Predicate {
  Row row{};
  bool is_negated = false;
};

/// Runs an instruction for the warp's active lanes.
using Action = std::function<void(Warp&)>;

struct Instruction {
  Action run;
  std::optional<Predicate> guard;
  bool is_aligned = false;  ///< It waits for the whole warp.
  bool is_move = false;     ///< From one register to another.
  bool is_wgmma = false;
  std::vector<Row> reads;
  std::vector<Row> writes;
  std::string_view text;
  int line = -1;  ///< In Program::lines.
};

using Special = uint64_t (*)(const Warp& warp, int lane);
/// Null for any other name.
Special special_register(std::string_view name);
uint64_t shared_base(const Warp& warp, int lane);
/// The address of kGroupScratch.
uint64_t group_scratch(const Warp& warp, int lane);

/// A row that holds `special + value` from the start.
struct Preset {
  Row row{};
  Special special = nullptr;
  uint64_t value = 0;
};

struct Extent {
  int64_t offset = 0;
  int64_t bytes = 0;
};

/// Zeroed shared memory in the driver's first KiB, where cooperative groups keep the barriers of tiles above a warp.
inline constexpr Extent kGroupScratch = {256, 288};

/// Each function has rows of its own, which a recursive call saves. Its parameters are in its frame of local memory.
struct Routine {
  bool is_linked = false;
  uint32_t entry = 0;
  uint32_t first_row = 0;
  uint32_t end_row = 0;
  int64_t frame_bytes = 0;
  int64_t frame_alignment = 16;
  std::vector<Extent> parameters;
  std::vector<Extent> results;
  std::vector<std::pair<Row, uint64_t>> frame_addresses;  ///< A call sets each row to its frame plus the offset.
};

struct SharedVariable {
  std::string_view name;
  Extent extent;
};

/// A module's text and the memory of its variables, which its kernels share.
struct LoadedModule {
  /// Throws InvalidArgument if the text is damaged.
  explicit LoadedModule(std::string ptx);

  /// That of a function, or of a variable in global or constant memory.
  [[nodiscard]] std::optional<uint64_t> address_of(std::string_view name) const;

  std::string text;
  Syntax syntax;
  std::map<std::string_view, size_t> functions;
  std::map<std::string_view, size_t> variables;
  std::vector<Region> regions;  ///< One for each variable.
  std::vector<Zeroed<std::byte>> memory;
  mutable ForkSafeMutex in_use;
};

/// The bits of a constant as an operand of this type.
uint64_t bits_of(const Term& constant, Type type);

struct Program {
  std::string name;
  const LoadedModule* module = nullptr;
  std::vector<Instruction> code;
  std::vector<SourceLine> lines;
  std::vector<Routine> routines;  ///< By the module's functions.
  size_t kernel = 0;
  std::vector<Extent> arguments;
  uint32_t rows = 0;
  std::vector<Preset> presets;
  std::vector<SharedVariable> shared;
  int64_t dynamic_shared_offset = kFirstSharedOffset;
};

/// Throws Unsupported for an instruction that is not known.
Program link(const LoadedModule& module, std::string_view symbol, std::string name);

}  // namespace cubind::emulator
