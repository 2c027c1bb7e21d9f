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
  FunctionPrinter(Functions functions, const KernelTraits& kernel, const CallTraits& call)
      : functions_(std::move(functions)),
        program_(functions_.program),
        kernel_(kernel),
        call_(call),
        has_slope_(functions_.slope != kNone && !program_.is_real(functions_.slope, 1)) {}

  std::string print() {
    Results of_score;
    if (functions_.score != kNone) of_score.push_back({"logit", in_base_2(program_, functions_.score)});
    if (has_slope_) of_score.push_back({"slope", functions_.slope});
    // One program reads the staged tile, and the other goes to memory.
    const bool score_is_staged =
        std::ranges::binary_search(program_.needed_by(std::span(&functions_.score, 1)), kernel_.staged);
    add_program("Score", of_score, score_is_staged ? kernel_.staged : kNone);
    if (functions_.visible != kNone) {
      add_program("Visible", {{"holds", functions_.visible}}, score_is_staged ? kNone : kernel_.staged);
    }
    if (functions_.kept != kNone) add_program("Kept", {{"holds", functions_.kept}});
    add_gradient(recomputes() ? of_score : Results());
    write_programs();
    if (kernel_.staged != kNone) {
      text_ += concat("using Staged = ", plain_.stored_type(kernel_.staged), ";\n",
                      "static __device__ __forceinline__ int staged_matrix(const Reader& in) {\n",
                      plain_.return_matrix(kernel_.staged), "}\n");
    }
    return concat("#include \"cubind/ops/attention/sparse/function/nodes.cuh\"\n",
                  "namespace cubind::attention {\nstruct PrintedFunction : NoFunction {\n",
                  "using KernelParams = ParamsWithFunction;\n",
                  "static constexpr bool exists = true, has_slope = ", has_slope_, ", recomputes = ", recomputes(),
                  ", has_whole_blocks = ", call_.has_whole_blocks, ", has_max_logit = ", call_.has_max_logit,
                  ", has_aligned_keys = ", kernel_.has_aligned_keys,
                  ", has_fixed_padding = ", kernel_.has_fixed_padding, ";\n", text_,
                  "};\n}\nnamespace cubind::generated {\nstruct Function : attention::PrintedFunction {};\n}\n");
  }

 private:
  [[nodiscard]] bool recomputes() const {
    if (has_slope_ && functions_.kept != kNone) return true;
    return std::ranges::any_of(functions_.terms, [&](const Functions::Term& term) {
      return has_slope_ || call_.has_softcap || is_on_score(program_, term.slope) || is_on_score(program_, term.load);
    });
  }

  void add_program(std::string_view name, const Results& results, Id staged = kNone) {
    if (results.empty()) return;
    programs_.emplace_back(name, ProgramPrinter(functions_, staged, kernel_.has_slow_shuffles).program(results));
  }

  /// The cheapest are unrolled, as far as the kernel allows.
  void write_programs() {
    std::ranges::stable_sort(programs_, {}, [](const auto& program) { return program.second.cost; });
    int cost = 0;
    for (const auto& [name, members] : programs_) {
      cost += members.cost;
      text_ += concat("struct ", name,
                      " : NoProgram {\n  static constexpr bool exists = true, is_long = ", cost > kernel_.unrolled_cost,
                      ";\n", members.text, "};\n");
    }
  }

  void add_gradient(Results results) {
    std::vector<Functions::Term> summed, scattered;
    for (const Functions::Term& term : functions_.terms) {
      const bool is_summed = program_[term.load].label() != ir::Label::kElement && summed.size() < kMostSummedTerms;
      (is_summed ? summed : scattered).push_back(term);
    }
    if (!scattered.empty()) programs_.emplace_back("Scatter", plain_.scatter(scattered));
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
                    "static __device__ __forceinline__ float* sum_of(int term, const Reader& in, int at) {\n",
                    addresses, "  return nullptr;\n}\n");
  }

  Functions functions_;
  ir::Program& program_;
  const KernelTraits& kernel_;
  const CallTraits& call_;
  ProgramPrinter plain_{functions_, kNone, kernel_.has_slow_shuffles};
  bool has_slope_;
  std::vector<std::pair<std::string_view, ProgramPrinter::Members>> programs_;
  std::string text_;
};

}  // namespace

std::string print_function(Functions functions, const KernelTraits& kernel, const CallTraits& call) {
  return FunctionPrinter(std::move(functions), kernel, call).print();
}

}  // namespace cubind::attention
