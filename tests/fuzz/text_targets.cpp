#include <unistd.h>

#include <array>
#include <utility>

#include "cubind/base/json.h"
#include "cubind/base/settings.h"
#include "cubind/dispatch/op_signature.h"
#include "cubind/dispatch/tuning_table.h"
#include "cubind/ops/attention/shared/function/derivative.h"
#include "cubind/ops/attention/shared/function/interpreter.h"
#include "cubind/ops/attention/shared/function/text.h"
#include "targets.h"

namespace cubind::fuzz {
namespace {

std::vector<std::string> table_seeds() {
  TuningTable table{.card = "Card \"\xC3\xA9\"\t", .arch = Arch::of_card(90)};
  table.entries[{"scale(x: float32[8])", "tuned"}] = {
      {{"tile", int64_t{-4}}, {"fast", "True"}}, 1.5e-6, 2e-6, 1700000000};
  return {table.to_json(),
          "\xEF\xBB\xBF{\"format_version\":1,\r\n\"card\":\"\\uD83D\\uDE00\\n\",\"arch\":\"8.0\","
          "\"entries\":[],\"other\":[null,true,{\"a\":-1E+2}]}"};
}

bool fuzz_table(std::string_view input) {
  if (const auto json = unless_refused([&] { return parse_json(input); })) {
    ensure(parse_json(quote_json(json->text)).text == json->text);
  }
  const auto table = unless_refused([&] { return TuningTable::parse(input, "table"); });
  if (!table) return false;
  const TuningTable again = TuningTable::parse(table->to_json(), "table");
  ensure(again.card == table->card && again.arch == table->arch && again.entries.size() == table->entries.size());
  for (const auto& [key, tuning] : table->entries) ensure(again.entries.at(key).config == tuning.config);
  return true;
}

std::vector<std::string> signature_seeds() { return {"... n, n -> ... n", "a 4,b->a b"}; }

bool fuzz_signature(std::string_view input) {
  const std::vector<Operand> inputs = {{"x", {{Expr::dim(0, 0), 4}}}, {"w", {{4}}}};
  const std::vector<Operand> outputs = {{"out", inputs[0].spec}};
  const auto splits = unless_refused([&] {
    const OpSignature signature("op", std::string(input));
    Guards guards("op");
    signature.check(inputs, outputs, guards);
    return signature.splits(outputs);
  });
  if (!splits) return false;
  for (const Split& split : *splits) ensure(split.axes.size() == 3 && split.axes.back() != kShared);
  return true;
}

std::vector<std::string> setting_seeds() {
  return {"CUBIND_BACKEND= 'Tuned' ",
          "CUBIND_ON_FALLBACK=error",
          "CUBIND_ARCH=compute_10.0f",
          "CUBIND_TUNINGS=off",
          "CUBIND_CACHE_LIMIT=1.5 GiB",
          "CUBIND_CACHE_DIR=\"~/a b\"",
          "PATH=/a::b"};
}

/// The input is the environment, but for a home. setenv would keep a copy of every value.
bool fuzz_settings(std::string_view input) {
  std::string variable(input);
  std::string home = "HOME=/home/ada";
  std::array<char*, 3> variables = {variable.data(), home.data(), nullptr};
  struct Restore {
    char** saved;
    ~Restore() { environ = saved; }
  } const restore{std::exchange(environ, variables.data())};
  ensure(raw_settings_are(raw_settings()));
  ensure(!cache_dir_setting().value_or("none").empty());
  for (const auto& dir : program_dirs_setting()) ensure(!dir.empty());
  const auto limit = unless_refused(cache_limit_setting);
  const auto settings = unless_refused(PlanSettings::from_environment);
  if (!limit || !settings) return false;
  ensure(limit->value_or(0) >= 0);
  ensure(!settings->arch || Arch::parse(settings->arch->name()) == settings->arch);
  return true;
}

std::vector<std::string> function_seeds() {
  return {"v1;array float 2;score;head;query;key;sub 2 3;load 0 1 4;mul 0 5;tanh 6;pow 7 0;max 8 5",
          "v1;array int 1;query;key;load 0 0;constant int -1;floor_div 2 3;mul 1 3;add 5 0;shl 4 6;lt 7 1;to_float 8",
          "v1;array long 1;key;load 0 0;constant int -1;to_long 2;mod 1 3;ushr 1 4;score;to_long 6;mul 5 7;to_int 8"};
}

/// What parses is differentiated and run, on arrays that have just their own elements.
bool fuzz_function(std::string_view input) {
  namespace ir = attention::ir;
  ir::Program program;
  const ir::Arguments leaves{program.leaf(ir::Kind::kScore), program.leaf(ir::Kind::kBatch),
                             program.leaf(ir::Kind::kHead), program.leaf(ir::Kind::kQuery),
                             program.leaf(ir::Kind::kKey)};
  const auto result = unless_refused([&] { return ir::parse_into(program, input, leaves); });
  if (!result) return false;
  std::vector<ir::Id> sources = {leaves.score};
  for (ir::Id id = 0; id < program.size(); ++id) {
    if (program[id].kind == ir::Kind::kLoad && program[id].type == ir::Type::kFloat) sources.push_back(id);
  }
  std::vector<ir::Id> roots = ir::differentiate(program, *result, sources);
  roots.push_back(*result);
  std::vector<std::vector<int64_t>> memory;
  std::vector<ir::HostArray> arrays;
  for (const auto [type, rank] : ir::arrays_of(input)) {
    const DType dtype =
        std::array{DType::kBool, DType::kInt32, DType::kFloat32, DType::kInt64}.at(static_cast<size_t>(type));
    arrays.push_back({memory.emplace_back(size_t{1} << rank, INT64_MIN).data(), dtype, std::vector<int64_t>(rank, 2)});
  }
  const std::array scores = {-1.5F, 0.0F, 1e30F};
  ir::Interpreter by_keys(program, roots, arrays, ir::Interpreter::Side::kKeys);
  ir::Interpreter by_queries(program, roots, arrays, ir::Interpreter::Side::kQueries);
  by_keys.start(1, 2, 4, scores.size());
  by_keys.run_row(9, scores.data());
  by_queries.start(1, 2, 8, scores.size());
  by_queries.run_row(5, scores.data());
  ensure(by_keys.bits(*result)[1] == by_queries.bits(*result)[1] || program[*result].type == ir::Type::kFloat);
  return true;
}

}  // namespace

std::vector<Target> text_targets() {
  return {{"tuning_table", table_seeds, fuzz_table},
          {"signature", signature_seeds, fuzz_signature},
          {"settings", setting_seeds, fuzz_settings},
          {"function", function_seeds, fuzz_function}};
}

}  // namespace cubind::fuzz
