#include "cubind/ops/attention/sparse/function/printer.h"

#include <algorithm>
#include <array>
#include <numbers>

#include "cubind/base/text.h"
#include "cubind/ops/attention/sparse/function/program_printer.h"

namespace cubind::attention {
namespace {

using ir::Id;
using ir::Kind;
using ir::kNone;
using Results = std::vector<ProgramPrinter::Result>;

/// By label.
constexpr std::array kAlong = {"kNothing", "kQuery", "kKey", "kDiagonal"};
/// Each takes registers, and code for its shuffles.
constexpr size_t kMostSummedTerms = 6;

bool is_on_score(const ir::Program& program, Id id) { return (program[id].on & ir::kOnScore) != 0; }

/// The factor goes into the terms of a sum, where it mostly costs nothing: they are hoisted, or the score.
Id in_base_2(ir::Program& program, Id id, int depth = 0) {
  ir::Node node = program[id];
  const bool is_linear = node.kind == Kind::kAdd || node.kind == Kind::kSub || node.kind == Kind::kSelect;
  if (!is_linear || depth == 4 || !is_on_score(program, id)) {
    return program.apply(Kind::kMul, {id, program.real(std::numbers::log2e_v<float>)});
  }
  for (Id& term : std::span(node.operands).last(2)) term = in_base_2(program, term, depth + 1);
  return program.apply(node.kind, node.operands);
}

class FunctionPrinter {
 public:
  FunctionPrinter(Functions functions, const FunctionForm& form)
      : functions_(std::move(functions)),
        program_(functions_.program),
        form_(form),
        has_slope_(functions_.slope != kNone && !program_.is_real(functions_.slope, 1)) {}

  std::string print() {
    Results of_score;
    if (functions_.score != kNone) of_score.push_back({"logit", in_base_2(program_, functions_.score)});
    if (has_slope_) of_score.push_back({"slope", functions_.slope});
    // One program reads the staged tile, and the other goes to memory.
    const bool score_is_staged = std::ranges::binary_search(program_.needed_by(std::span(&functions_.score, 1)), form_.staged);
    add_program("Score", of_score, score_is_staged ? form_.staged : kNone);
    if (functions_.visible != kNone) {
      add_program("Visible", {{"holds", functions_.visible}}, score_is_staged ? kNone : form_.staged);
    }
    if (functions_.kept != kNone) add_program("Kept", {{"holds", functions_.kept}});
    add_gradient(recomputes() ? of_score : Results());
    if (form_.staged != kNone) {
      text_ += concat("using Staged = ", plain_.stored_type(form_.staged), ";\n",
                      "static __device__ __forceinline__ int staged_matrix(const Reader& in) {\n",
                      plain_.return_matrix(form_.staged), "}\n");
    }
    return concat("#include \"cubind/ops/attention/sparse/function/nodes.cuh\"\n",
                  "namespace cubind::attention {\nstruct PrintedFunction : NoFunction {\n",
                  "using KernelParams = ParamsWithFunction;\n", "static constexpr bool exists = true, has_slope = ",
                  has_slope_, ", recomputes = ", recomputes(), ", has_whole_blocks = ", form_.has_whole_blocks,
                  ", has_max_logit = ", form_.has_max_logit, ", has_aligned_keys = ", form_.has_aligned_keys, ";\n",
                  "static constexpr int experiment = ", form_.experiment, ";\n", text_,
                  "};\n}\nnamespace cubind::generated {\nstruct Function : attention::PrintedFunction {};\n}\n");
  }

 private:
  [[nodiscard]] bool recomputes() const {
    if (has_slope_ && functions_.kept != kNone) return true;
    return std::ranges::any_of(functions_.terms, [&](const Functions::Term& term) {
      return has_slope_ || form_.has_softcap || is_on_score(program_, term.slope) || is_on_score(program_, term.load);
    });
  }

  void add_program(std::string_view name, const Results& results, Id staged = kNone) {
    if (!results.empty()) text_ += ProgramPrinter(functions_, staged, form_.experiment).program(name, results);
  }

  void add_gradient(Results results) {
    std::vector<Functions::Term> summed, scattered;
    for (const Functions::Term& term : functions_.terms) {
      const bool is_summed = program_[term.load].label() != ir::Label::kElement && summed.size() < kMostSummedTerms;
      (is_summed ? summed : scattered).push_back(term);
    }
    if (!scattered.empty()) text_ += plain_.scatter(scattered);
    if (summed.empty()) return add_program("Gradient", results);
    std::string terms, addresses;
    for (size_t at = 0; at < summed.size(); ++at) {
      const auto [load, slope] = summed[at];
      const ir::Label label = program_[load].label();
      results.push_back({concat("slopes[", at, "]"), slope});
      terms += concat("{Along::", kAlong.at(static_cast<size_t>(label)), ", ", !program_.is_real(slope, 1), "}, ");
      addresses += concat("  if (term == ", at, ") {\n", plain_.return_address(load), "  }\n");
    }
    add_program("Gradient", results);
    text_ += concat("static constexpr int term_count = ", summed.size(), ";\n",
                    "static __device__ constexpr GradientTerm term(int at) {\n  const GradientTerm all[] = {", terms,
                    "};\n  return all[at];\n}\n",
                    "static __device__ __forceinline__ float* sum_of(int term, const Reader& in, int at) {\n", addresses,
                    "  return nullptr;\n}\n");
  }

  Functions functions_;
  ir::Program& program_;
  const FunctionForm& form_;
  ProgramPrinter plain_{functions_};
  bool has_slope_;
  std::string text_;
};

}  // namespace

std::string print_function(Functions functions, const FunctionForm& form) {
  return FunctionPrinter(std::move(functions), form).print();
}

}  // namespace cubind::attention
