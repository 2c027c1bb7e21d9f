#include "cubind/dispatch/tunings.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <mutex>

#include "cubind/base/error.h"
#include "cubind/base/files.h"
#include "cubind/base/fork.h"
#include "cubind/dispatch/op.h"
#include "cubind/dispatch/warn_once.h"
#include "cubind/jit/embedded.h"
#include "cubind/plan/trace.h"

namespace cubind {
namespace {

namespace fs = std::filesystem;

std::atomic<int64_t> epoch = 0;

/// With neither a table nor a fault, there is no such file.
struct Loaded {
  ConfigSource source;
  std::string where;
  std::shared_ptr<const TuningTable> table;
  std::string fault;
};

std::optional<fs::path> user_dir(const PlanSettings& settings) {
  if (settings.tuning_dir) return settings.tuning_dir;
  const auto cache = cache_dir_setting();
  return cache ? std::optional(*cache / "tunings") : std::nullopt;
}

/// "nvidia-h100-80gb-hbm3.json"
std::string file_name_of(std::string_view card) {
  std::string name = normalize_choice(card);
  const auto is_odd = [](char c) { return (c < 'a' || c > 'z') && (c < '0' || c > '9') && c != '_'; };
  std::ranges::replace_if(name, is_odd, '-');
  return name + ".json";
}

/// Parses a file again only if it has changed.
Loaded load_user_table(const fs::path& path) {
  static ForkSafeMutex mutex;
  static auto* known = new std::map<fs::path, std::pair<std::string, Loaded>>;
  Loaded loaded{.source = ConfigSource::kUserTable, .where = path.string()};
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return loaded;
  const std::string state =
      concat(status.st_ino, " ", status.st_size, " ", status.st_ctim.tv_sec, " ", status.st_ctim.tv_nsec, " ", epoch);
  const std::scoped_lock lock(mutex);
  if (const auto found = known->find(path); found != known->end() && found->second.first == state) {
    return found->second.second;
  }
  try {
    loaded.table = std::make_shared<const TuningTable>(TuningTable::read(path));
  } catch (const InvalidArgument& error) {
    loaded.fault = error.what();
  }
  known->insert_or_assign(path, std::pair(state, loaded));
  return loaded;
}

const std::vector<Loaded>& shipped_tables() {
  const ForkDelay delay;
  static const auto* tables = [] {
    auto* all = new std::vector<Loaded>;
    for (const EmbeddedFile& file : embedded_tunings()) {
      const std::string where = concat("the shipped ", file.name);
      all->push_back({ConfigSource::kShippedTable, where,
                      std::make_shared<const TuningTable>(TuningTable::parse(file.bytes, where))});
    }
    return all;
  }();
  return *tables;
}

/// The user's for this card, the user's for its architecture, and the shipped one for its architecture.
std::vector<Loaded> tables_for(const PlanSettings& settings, const DeviceInfo& gpu) {
  std::vector<Loaded> tables;
  if (const auto dir = user_dir(settings)) {
    tables.push_back(load_user_table(*dir / file_name_of(gpu.name)));
    if (gpu.name != gpu.arch.name()) {
      Loaded general = load_user_table(*dir / file_name_of(gpu.arch.name()));
      if (general.table || !general.fault.empty()) tables.push_back(std::move(general));
    }
  }
  for (Loaded& each : tables) {
    if (!each.table || each.table->arch.sm == gpu.arch.sm) continue;
    each.fault = concat(each.where, " is for ", each.table->arch.name(), ", not ", gpu.arch.name());
    each.table = nullptr;
  }
  for (const Loaded& shipped : shipped_tables()) {
    if (shipped.table->arch.sm == gpu.arch.sm) tables.push_back(shipped);
  }
  return tables;
}

/// Takes a number from the start of the text.
std::optional<int64_t> take_number(std::string_view& text) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  text.remove_prefix(end - text.data());
  return error == std::errc() ? std::optional(number) : std::nullopt;
}

/// Whether `marked` would read as `text` with the values of its traced sizes in it.
Condition reads_as(std::string_view marked, std::string_view text, Trace& trace) {
  std::vector<std::pair<int64_t, int64_t>> terms_and_values;
  for (size_t at = marked.find(Trace::kMark); at != std::string_view::npos; at = marked.find(Trace::kMark)) {
    if (!text.starts_with(marked.substr(0, at))) return Condition(0);
    text.remove_prefix(at);
    marked.remove_prefix(at + Trace::kMark.size());
    const auto value = take_number(text);
    if (!value) return Condition(0);
    terms_and_values.emplace_back(take_number(marked).value(), *value);
    marked.remove_prefix(1);
  }
  if (marked != text) return Condition(0);
  Condition same(1);
  for (const auto& [term, value] : terms_and_values) same = same & (trace.term(static_cast<int>(term)) == value);
  return same;
}

/// Where the file system has no locks, a writer can still damage nothing, though it may lose another's entries.
class FolderLock {
 public:
  explicit FolderLock(const fs::path& dir) : file_(open((dir / ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
    while (file_ >= 0 && flock(file_, LOCK_EX) != 0 && errno == EINTR) continue;
  }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock() {
    if (file_ < 0) return;
    flock(file_, LOCK_UN);  // Closing is not enough if a fork has copied the descriptor.
    close(file_);
  }

 private:
  int file_;
};

}  // namespace

std::vector<std::string> attribute_key(const Attributes& attributes) {
  std::vector<std::string> parts;
  for (const auto& [name, value] : attributes) {
    if (const auto* whole = std::get_if<int64_t>(&value)) {
      parts.push_back(concat(name, "=", *whole));
    } else if (const auto* text = std::get_if<std::string>(&value)) {
      parts.push_back(concat(name, "=", normalize_choice(*text)));
    } else if (value != Attribute(false)) {
      parts.push_back(name);
    }
  }
  return parts;
}

std::optional<std::string> problem_key(std::string_view op, const std::vector<Operand>& inputs,
                                       const std::vector<std::string>& attributes) {
  const auto is_known = [](const Expr& size) { return size.is_known(); };
  for (const Operand& input : inputs) {
    if (!std::ranges::all_of(input.spec.shape, is_known)) return std::nullopt;
  }
  std::string key = describe_call(op, inputs);
  if (!attributes.empty()) key.insert(key.size() - 1, "; " + join(attributes));
  return key;
}

std::optional<std::string> problem_key(const Call& call) {
  std::vector<std::string> attributes = attribute_key(call.attributes);
  if (call.mapped_rank > 0) attributes.push_back(concat("mapped_rank=", call.mapped_rank));
  auto key = problem_key(call.op, call.inputs, attributes);
  const Op& op = find_op(call.op);
  if (key && op.tuning_key) return concat(call.op, "(", join(op.tuning_key(call)), ")");
  return key;
}

ConfigChoice choose_config(const ConfigRequest& request, const PlanSettings& settings, const DeviceInfo& gpu,
                           const WarningSink& warn) {
  if (!request.explicit_config.empty()) return {.source = ConfigSource::kExplicit, .config = request.explicit_config};
  ConfigChoice choice{.passed = {"the call sets no knob"}};
  if (!settings.use_tunings || !request.problem) {
    choice.passed.emplace_back(settings.use_tunings ? "no table is read, since a size is not known until launch"
                                                    : "no table is read, since CUBIND_TUNINGS is off");
    return choice;
  }
  for (const Loaded& each : tables_for(settings, gpu)) {
    std::string fault = each.fault;
    if (each.table) {
      const auto found = each.table->entries.find({*request.problem, request.backend});
      if (found == each.table->entries.end()) {
        choice.passed.push_back(each.where + " has no entry for this problem");
        continue;
      }
      const KnobValues& config = found->second.config;
      const auto reason = config.empty() ? std::nullopt : request.why_not(config);
      if (!reason) return {each.source, config, each.where, std::move(choice.passed)};
      fault = concat(each.where, " has a config for ", *request.problem, " that no longer suits: ", *reason);
    }
    choice.passed.push_back(fault.empty() ? each.where + " does not exist" : fault);
    if (!warn || fault.empty() || each.source != ConfigSource::kUserTable) continue;
    const char* way_out = each.table ? "tune that problem again" : "mend or delete the file";
    warn_once(fault, concat(fault, "\nIt is passed over; ", way_out), warn);
  }
  return choice;
}

bool has_tuned_config(const Call& call, Trace& trace, const PlanSettings& settings, const DeviceInfo& gpu) {
  if (!settings.use_tunings) return false;
  const std::string problem = problem_key(call).value();
  for (const Loaded& each : tables_for(settings, gpu)) {
    if (!each.table) continue;
    for (const auto& [key, tuning] : each.table->entries) {
      if (!tuning.config.empty() && reads_as(problem, key.first, trace).surely()) return true;
    }
  }
  return false;
}

fs::path user_table_path(const PlanSettings& settings, std::string_view card) {
  const auto dir = user_dir(settings);
  if (!dir) throw Error("there is no folder for tuning tables, since the user has no home; set CUBIND_TUNING_DIR");
  return *dir / file_name_of(card);
}

int64_t save_tunings(const TuningTable& table, const PlanSettings& settings, bool overwrite) {
  const fs::path path = user_table_path(settings, table.card);
  std::error_code failure;
  fs::create_directories(path.parent_path(), failure);
  if (failure) {
    throw Error("cannot make the folder ", path.parent_path().string(), ": ", failure.message(),
                "; set CUBIND_TUNING_DIR to one that can be written");
  }
  const FolderLock lock(path.parent_path());
  TuningTable all{.card = table.card, .arch = table.arch};
  try {
    if (fs::exists(path, failure)) all = TuningTable::read(path);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(error.what(), "\nNothing is added to it; mend or delete the file");
  }
  for (auto& [key, tuning] : all.entries) {
    // Older than any entry, so it gives way, and passes on its other fields.
    if (overwrite && table.entries.contains(key)) tuning.tuned_at = -1;
  }
  const int64_t changed = all.merge(table);
  const std::string text = all.to_json();
  // A table that has outgrown a limit would be passed over as a whole.
  TuningTable::parse(text, concat("with the new entries, ", path.string()));
  const fs::path linked = fs::canonical(path, failure);  // A link to a shared table stays one.
  const fs::path& file = failure ? path : linked;
  remove_abandoned_writes(file.parent_path(), [&](const fs::path& target) { return target == file; });
  write_file(file, text);
  ++epoch;
  return changed;
}

int64_t tuning_epoch() { return epoch.load(std::memory_order_relaxed); }

}  // namespace cubind
