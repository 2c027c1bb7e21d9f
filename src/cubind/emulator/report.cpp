#include "cubind/emulator/report.h"

#include "cubind/emulator/access.h"
#include "cubind/jit/signature.h"

namespace cubind::emulator {
namespace {

std::string in_parentheses(const Coordinates& place) { return concat("(", join(place), ")"); }

std::string describe_thread(const Grid& grid, uint32_t cluster, Agent thread) {
  const int span = grid.block_warps * kWarpLanes;
  return concat("thread ", in_parentheses(coordinates_of(thread % span, grid.sizes.block)), " of block ",
                in_parentheses(grid.block_at(cluster, thread / span)));
}

std::string one_line(std::string_view text) {
  constexpr size_t kLongest = 100;
  std::istringstream words{std::string(text)};
  std::string line;
  for (std::string word; line.size() < kLongest && words >> word;) line += concat(line.empty() ? "" : " ", word);
  return line.size() >= kLongest ? line.substr(0, kLongest) + " ..." : line;
}

std::string byte_of(int64_t offset, std::string_view name, int64_t bytes) {
  return concat("byte ", offset, " of ", name,
                offset >= 0 && offset + 16 <= bytes ? "" : concat(" (", bytes, " bytes)"));
}

/// "tile" for the symbol of a variable in a function, "_ZZ6kernelPfE4tile".
std::string variable_name(std::string_view symbol) {
  const std::string name = demangled(std::string(symbol));
  return std::string(symbol.starts_with("_Z") && !name.empty() ? name.substr(name.rfind(':') + 1) : symbol);
}

std::string describe_shared(const Warp& warp, uint64_t address) {
  const Grid& grid = warp.cluster.grid;
  const int64_t whole = static_cast<int32_t>(address);
  const int64_t rank = (whole + (1 << (kRankShift - 1))) >> kRankShift;
  const int64_t offset = whole - (rank << kRankShift);
  std::string name = "dynamic shared memory";
  Extent nearest{grid.program.dynamic_shared_offset, grid.sizes.smem_bytes};
  const auto distance = [&](Extent extent) {
    return std::max(extent.offset - offset, offset - extent.offset - extent.bytes);
  };
  for (const SharedVariable& variable : grid.program.shared) {
    if (nearest.bytes > 0 && distance(variable.extent) >= distance(nearest)) continue;
    name = "the shared variable " + variable_name(variable.name);
    nearest = variable.extent;
  }
  return concat(byte_of(offset - nearest.offset, name, nearest.bytes),
                rank == warp.block.rank ? "" : concat(" in the cluster's block of rank ", rank));
}

std::string buffer_at(const Warp& warp, uint64_t address) {
  const TracedRegion* found = warp.cluster.grid.region_at(address);
  const uint64_t window = window_of(address);
  return found != nullptr && window >= kFirstBufferWindow && window < kFirstVariableWindow ? found->region->name : "";
}

std::string_view verb_of(int use, bool is_past) {
  if ((use & kWrites) == 0) return is_past ? "read" : "reads";
  if ((use & kReads) == 0) return is_past ? "wrote" : "writes";
  return is_past ? "updated" : "updates";
}

std::string heading(const Warp& warp, int lane, Fault kind) {
  const Cluster& cluster = warp.cluster;
  return concat(name_of(kind), " in ", cluster.grid.program.name, ": ",
                describe_thread(cluster.grid, cluster.index, warp.thread(lane)), " ");
}

/// As in "0-31, 64".
std::string as_ranges(const std::vector<int>& rising) {
  std::string text;
  for (size_t at = 0; at < rising.size(); ++at) {
    const bool follows = at > 0 && rising[at] == rising[at - 1] + 1;
    const bool is_followed = at + 1 < rising.size() && rising[at + 1] == rising[at] + 1;
    if (!follows) text += concat(at > 0 ? ", " : "", rising[at]);
    if (follows && !is_followed) text += concat("-", rising[at]);
  }
  return text;
}

}  // namespace

std::string_view name_of(Fault kind) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"out of bounds", "misaligned address", "write to an input", "read of unwritten shared memory", "data race",
       "missing proxy fence", "wgmma in flight", "deadlock", "endless loop", "trap", "illegal operand"});
  return kNames.at(static_cast<size_t>(kind));
}

std::string source_of(const Program& program, size_t instruction) {
  const Instruction& code = program.code[instruction];
  const Syntax& syntax = program.module->syntax;
  std::vector<std::string> places;
  for (int at = code.line; at >= 0 && places.size() < 16; at = program.lines[at].caller) {
    const SourceLine& line = program.lines[at];
    const auto file = syntax.files.find(line.file);
    if (file != syntax.files.end() && line.line > 0) places.push_back(concat(file->second, ":", line.line));
  }
  if (places.empty()) places.push_back(concat("line ", syntax.line_of(code.text), " of the PTX"));
  places.front() += concat(": ", one_line(code.text));
  return "\n    at " + join(places, "\n    called from ");
}

std::string describe_address(const Warp& warp, uint64_t address) {
  const uint64_t window = window_of(address);
  const auto offset = static_cast<int64_t>(address - base_of(window));
  if (window == kSharedWindow) return describe_shared(warp, address);
  if (window == kLocalWindow) return concat("address ", static_cast<int32_t>(offset), " of local memory");
  const TracedRegion* found = warp.cluster.grid.region_at(address);
  if (found == nullptr) return concat("the address 0x", std::hex, address, ", which is in no buffer");
  const Region& region = *found->region;
  return byte_of(offset, window < kFirstVariableWindow ? region.name : variable_name(region.name), region.bytes);
}

void fail(const Warp& warp, int lane, Fault kind, std::string_view what, std::string_view more) {
  throw KernelFault(kind,
                    concat(heading(warp, lane, kind), what, source_of(warp.cluster.grid.program, warp.address), more));
}

void fail_earlier(const Warp& warp, int lane, uint32_t instruction, Fault kind, std::string_view what) {
  throw KernelFault(kind, concat(heading(warp, lane, kind), what, source_of(warp.cluster.grid.program, instruction)));
}

void fail_at(const Warp& warp, int lane, Fault kind, int use, uint64_t address, int bytes, std::string_view why) {
  throw KernelFault(
      kind,
      concat(heading(warp, lane, kind), verb_of(use, false), " ", bytes, bytes == 1 ? " byte" : " bytes", " at ",
             describe_address(warp, address), why, source_of(warp.cluster.grid.program, warp.address)),
      buffer_at(warp, address));
}

void report_conflict(const Warp& warp, Fault kind, uint64_t address, const Trace& access, const Trace& old) {
  const Cluster& cluster = warp.cluster;
  const Grid& grid = cluster.grid;
  const bool was_product = grid.program.code[old.instruction].is_wgmma;
  if (was_product) kind = Fault::kWgmmaInFlight;
  std::string_view advice = "No barrier orders the two.";
  if (old.cluster != access.cluster) advice = "No fence and atomic order the two blocks.";
  if (old.agent != old.thread) advice = "That is asynchronous, and this thread does not know that it has finished.";
  if (kind == Fault::kMissingProxyFence) advice = "Put fence.proxy.async between the two, before the barrier.";
  throw KernelFault(kind,
                    concat(heading(warp, access.thread % kWarpLanes, kind), verb_of(access.use, false), " ",
                           describe_address(warp, address), source_of(grid.program, access.instruction), "\n  which ",
                           describe_thread(grid, old.cluster, old.thread), " ", verb_of(old.use, true),
                           source_of(grid.program, old.instruction), "\n  ", advice),
                    buffer_at(warp, address));
}

void report_stuck(const Cluster& cluster, Fault kind, std::string_view why) {
  constexpr int kMostPlaces = 12;
  struct Crowd {
    std::vector<int> threads;
    std::string note;
  };
  std::map<std::pair<int, uint32_t>, Crowd> crowds;
  for (const Warp& warp : cluster.warps) {
    for (const int lane : Lanes(warp.alive)) {
      Crowd& crowd = crowds[{warp.block.rank, warp.address_of(lane)}];
      crowd.threads.push_back(warp.thread(lane) - warp.block.first_warp * kWarpLanes);
      if (!has_lane(warp.at_mbarrier, lane) || !crowd.note.empty()) continue;
      crowd.note = concat(" for the mbarrier at ", describe_address(warp, warp.awaited_mbarrier), "; ",
                          cluster.mbarriers.at(warp.awaited_mbarrier).describe());
    }
  }
  std::string text = concat(name_of(kind), " in ", cluster.grid.program.name, ": ", why);
  int shown = 0;
  for (const auto& [place, crowd] : crowds) {
    if (++shown > kMostPlaces) break;
    const bool is_one = crowd.threads.size() == 1;
    text += concat("\n  ", is_one ? "thread " : "threads ", as_ranges(crowd.threads), " of block ",
                   in_parentheses(cluster.blocks[place.first].place),
                   kind == Fault::kDeadlock ? (is_one ? " waits" : " wait") : (is_one ? " is" : " are"), crowd.note,
                   source_of(cluster.grid.program, place.second));
  }
  throw KernelFault(kind, text);
}

}  // namespace cubind::emulator
