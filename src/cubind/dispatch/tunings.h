// Which config a call gets: the caller's own, that of the user's table, that of the shipped one, or the heuristic's.
#pragma once

#include "cubind/dispatch/fallback.h"
#include "cubind/dispatch/tuning_table.h"

namespace cubind {

enum class ConfigSource : uint8_t { kExplicit, kUserTable, kShippedTable, kHeuristic };

struct ConfigChoice {
  ConfigSource source = ConfigSource::kHeuristic;
  KnobValues config;
  std::string table;  ///< The file that has the config, if one has.
  /// Why each source before this one was passed over.
  std::vector<std::string> passed;
};

/// The name of a problem in a table, as in "scale(x: float32[8]; axis=1)". Nothing unless every size is known.
std::optional<std::string> problem_key(std::string_view op, const std::vector<Operand>& inputs,
                                       const std::vector<std::string>& attributes);
/// For a library op's call, which has been validated.
std::optional<std::string> problem_key(const Call& call);
/// A real number is an argument of the kernel, so only its presence counts. A flag that is off is as good as none.
std::vector<std::string> attribute_key(const Attributes& attributes);

struct ConfigRequest {
  std::optional<std::string> problem;
  std::string backend;
  /// If this has any knob, no table is read: a mixture of two configs is one that nobody has checked.
  KnobValues explicit_config;
  /// Tries a table's config, and gives the reason if it no longer suits the op.
  std::function<std::optional<std::string>(const KnobValues&)> why_not;
};

/// A user's table that is damaged, or has a config that does not suit, is passed over. That costs one warning,
/// unless the sink is empty.
ConfigChoice choose_config(const ConfigRequest& request, const PlanSettings& settings, const DeviceInfo& gpu,
                           const WarningSink& warn = warn_on_stderr);

/// Whether a table sets any knob for a call whose sizes are those of `trace`. It pins the answer.
bool has_tuned_config(const Call& call, Trace& trace, const PlanSettings& settings, const DeviceInfo& gpu);

/// The file that holds the user's table for a card. Throws Error if there is no folder for it.
std::filesystem::path user_table_path(const PlanSettings& settings, std::string_view card);

/// Merges entries into the user's table for their card. Processes may do so at once, and a reader sees the old file or
/// the new one. With `overwrite`, they replace even later ones. A damaged table is refused, and stays as it is.
/// Gives the number of entries that are new or changed.
int64_t save_tunings(const TuningTable& table, const PlanSettings& settings, bool overwrite);

/// Whatever remembers Plans does so for one epoch. Saving tunings starts a new one.
int64_t tuning_epoch();

}  // namespace cubind
