// What tests ask of the stand-in.
#include <utility>

#include "cubind/base/hash.h"
#include "cubind/base/text.h"
#include "stand_in/state.h"

namespace stand_in {

State& state() {
  static auto* shared = new State;
  return *shared;
}

std::vector<Work> take_work() {
  const std::scoped_lock lock(state().mutex);
  return std::exchange(state().work, {});
}

int64_t call_count(std::string_view function) {
  const std::scoped_lock lock(state().mutex);
  int64_t total = 0;
  for (const auto& [name, count] : state().calls) total += function.empty() || name == function ? count : 0;
  return total;
}

void fail_next(std::string_view function, CUresult result) {
  const std::scoped_lock lock(state().mutex);
  state().failures[std::string(function)] = result;
}

}  // namespace stand_in

const char* stand_in_take_work() {
  using cubind::concat;
  using cubind::join;
  std::vector<std::string> objects;
  for (const stand_in::Work& work : stand_in::take_work()) {
    std::vector<std::string> args;
    for (const std::string& bytes : work.args) args.push_back('"' + cubind::to_hex(bytes) + '"');
    objects.push_back(concat(std::boolalpha, R"({"kind": ")", work.kind, R"(", "device": )", work.device,
                             R"(, "stream": )", reinterpret_cast<uintptr_t>(work.stream), R"(, "captured": )",
                             work.captured, R"(, "symbol": ")", work.symbol, R"(", "grid": [)", join(work.grid),
                             R"(], "block": [)", join(work.block), R"(], "cluster": [)", join(work.cluster),
                             R"(], "smem_bytes": )", work.smem_bytes, R"(, "programmatic": )", work.programmatic,
                             R"(, "args": [)", join(args), R"(], "to": )", work.to, R"(, "from": )", work.from,
                             R"(, "bytes": )", work.bytes, R"(, "pattern": )", work.pattern, "}"));
  }
  thread_local std::string text;
  text = concat("[", join(objects), "]");
  return text.c_str();
}
