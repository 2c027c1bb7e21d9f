// Branches, calls and the end of a thread.
#include "cubind/emulator/access.h"
#include "cubind/emulator/decoder.h"
#include "cubind/emulator/report.h"
#include "cubind/emulator/system_calls.h"

namespace cubind::emulator {
namespace {

constexpr size_t kMaxCallDepth = 1024;
/// For the registers that the recursive calls of one function save, if all threads of a cluster go as deep.
constexpr size_t kMaxSavedBytes = size_t{1} << 30;

size_t deepest_recursion(const Warp& warp, const Routine& routine) {
  const size_t rows = std::max<size_t>(routine.end_row - routine.first_row, 1);
  return kMaxSavedBytes / (warp.cluster.warps.size() * kWarpLanes * rows * sizeof(uint64_t));
}

Action branch(Decoder& decoder) {
  decoder.take("uni");
  return [target = decoder.labels(0).front()](Warp& warp) { warp.jump(warp.active, target); };
}

Action branch_by_index(Decoder& decoder) {
  decoder.take("uni");
  return [index = decoder.source(0), targets = decoder.labels(1)](Warp& warp) {
    const auto index_of = [&](int lane) { return static_cast<uint32_t>(warp[index][lane]); };
    group_lanes(warp.active, index_of, [&](uint32_t chosen, Mask lanes) {
      if (chosen >= targets.size())
        fail(warp, first_lane(lanes), Fault::kMisuse, concat("has no branch number ", chosen));
      warp.jump(lanes, targets[chosen]);
    });
  };
}

/// Between a caller's parameter and its callee's, which are both in local memory.
void copy_parameter(Warp& warp, int lane, uint64_t to, uint64_t from, int64_t bytes) {
  if (bytes == 0) return;
  const Access access(warp, Space::kLocal, kReads);
  std::copy_n(access.find(lane, from, bytes, 1).data, bytes, access.find(lane, to, bytes, 1).data);
}

struct CallSite {
  std::vector<Row> results;
  std::vector<Row> arguments;

  void call(Warp& warp, Mask lanes, const Routine& routine) const {
    if (!routine.is_linked || routine.parameters.size() != arguments.size() ||
        routine.results.size() != results.size()) {
      fail(warp, first_lane(lanes), Fault::kMisuse, "calls what is no function of that type");
    }
    for (const int lane : Lanes(lanes)) {
      Stack& stack = warp.stacks[lane];
      if (stack.calls.size() == kMaxCallDepth)
        fail(warp, lane, Fault::kOutOfBounds, concat("nests more than ", kMaxCallDepth, " calls"));
      CallFrame frame{.routine = &routine, .return_address = warp.address + 1, .callers_end = std::ssize(stack.memory)};
      for (const Row result : results) frame.result_addresses.push_back(warp[result][lane]);
      std::vector<uint64_t> argument_addresses;
      for (const Row argument : arguments) argument_addresses.push_back(warp[argument][lane]);
      if (const size_t depth = std::ranges::count(stack.calls, &routine, &CallFrame::routine); depth > 0) {
        if (depth > deepest_recursion(warp, routine)) {
          fail(warp, lane, Fault::kOutOfBounds, concat("nests more than ", depth, " calls of one function"));
        }
        frame.saved_rows.reserve(routine.end_row - routine.first_row);
        for (uint32_t row = routine.first_row; row < routine.end_row; ++row)
          frame.saved_rows.push_back(warp[Row{row}][lane]);
      }
      warp.enter(only_lane(lane), routine);
      frame.start = std::ssize(stack.memory) - routine.frame_bytes;
      for (size_t at = 0; at < arguments.size(); ++at) {
        copy_parameter(warp, lane, frame.start + routine.parameters[at].offset, argument_addresses[at],
                       routine.parameters[at].bytes);
      }
      stack.calls.push_back(std::move(frame));
    }
    warp.jump(lanes, routine.entry);
  }
};

Action call_function(Decoder& decoder) {
  decoder.take("uni");
  CallSite site;
  size_t next = 0;
  const auto read_list = [&](std::vector<Row>& rows) {
    if (next >= decoder.count() || decoder.term(next).kind != Term::Kind::kList) return;
    for (const Term& term : decoder.parts(next++)) {
      const Variable* variable = decoder.variable(term);
      decoder.require(variable != nullptr && variable->space == Space::kParam);
      rows.push_back(decoder.source(term));
    }
  };
  read_list(site.results);
  const Term& callee = decoder.term(next++);
  read_list(site.arguments);
  const LoadedModule& module = decoder.module();
  if (const auto named = module.functions.find(callee.name); named != module.functions.end()) {
    if (module.syntax.functions[named->second].body.data() == nullptr)
      return system_call(callee.name, site.results, site.arguments);
  }
  return [=, pointer = decoder.source(callee)](Warp& warp) {
    const Program& program = warp.cluster.grid.program;
    const auto index_of = [&](int lane) { return warp[pointer][lane] - base_of(kFunctionWindow); };
    group_lanes(warp.active, index_of, [&](uint64_t index, Mask lanes) {
      const bool is_function = index < program.routines.size() && index != program.kernel;
      const Routine unlinked;  // A temporary in its place would make the frame point to a copy.
      site.call(warp, lanes, is_function ? program.routines[index] : unlinked);
    });
  };
}

uint32_t leave_function(Warp& warp, int lane) {
  Stack& stack = warp.stacks[lane];
  const CallFrame frame = std::move(stack.calls.back());
  stack.calls.pop_back();
  const Routine& routine = *frame.routine;
  for (size_t at = 0; at < routine.results.size(); ++at) {
    copy_parameter(warp, lane, frame.result_addresses[at], frame.start + routine.results[at].offset,
                   routine.results[at].bytes);
  }
  uint32_t row = routine.first_row;
  for (const uint64_t value : frame.saved_rows) warp[Row{row++}][lane] = value;
  stack.memory.resize(frame.callers_end);
  return frame.return_address;
}

Action return_from_function(Decoder& decoder) {
  decoder.take("uni");
  return [](Warp& warp) {
    if (warp.stacks[first_lane(warp.active)].calls.empty()) return warp.exit(warp.active);
    PerLane<uint32_t> addresses{};
    for (const int lane : Lanes(warp.active)) addresses[lane] = leave_function(warp, lane);
    group_lanes(
        warp.active, [&](int lane) { return addresses[lane]; },
        [&](uint32_t address, Mask lanes) { warp.jump(lanes, address); });
  };
}

Action allocate_on_stack(Decoder& decoder) {
  const Type type = decoder.type();
  const int64_t alignment = decoder.count() > 2 ? decoder.constant(2) : 8;
  decoder.require(alignment > 0 && alignment <= kMaxLocalBytes);
  return [=, target = decoder.target(0), size = decoder.source(1)](Warp& warp) {
    for (const int lane : Lanes(warp.active)) {
      const auto bytes = static_cast<int64_t>(std::min<uint64_t>(type.extend(warp[size][lane]), kMaxLocalBytes));
      warp.enter(only_lane(lane), {.frame_bytes = bytes, .frame_alignment = alignment});
      warp[target][lane] = std::ssize(warp.stacks[lane].memory) - bytes;
    }
  };
}

Action exit_thread(Decoder& /*decoder*/) {
  return [](Warp& warp) { warp.exit(warp.active); };
}

Action trap_thread(Decoder& /*decoder*/) {
  return [](Warp& warp) { fail(warp, first_lane(warp.active), Fault::kTrap, "stops the kernel"); };
}

}  // namespace

Opcodes control_opcodes() {
  return {
      {"alloca", allocate_on_stack},
      {"bra", branch},
      {"brkpt", trap_thread},
      {"brx.idx", branch_by_index},
      {"call", call_function},
      {"exit", exit_thread},
      // A launch starts after the one before it has ended.
      {"griddepcontrol", no_effect},
      {"nanosleep", no_effect},
      {"pmevent", no_effect},
      {"ret", return_from_function},
      {"setmaxnreg", no_effect},
      {"trap", trap_thread},
  };
}

}  // namespace cubind::emulator
