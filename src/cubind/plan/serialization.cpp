// The stored form of a Plan. Reading goes through the methods that built it, and so through all of their checks.
#include <algorithm>
#include <bit>

#include "cubind/base/error.h"
#include "cubind/plan/plan.h"

namespace cubind {
namespace {

/// Version 2 has the alternatives after the steps. Version 3 has launchers, and floats in the other host calls.
constexpr Format kPlanFormat = {.magic = "cubind-plan\n", .version = 3, .title = "Plan"};

bool needs_version_3(const Plan& plan) {
  const auto is_float = [](const HostCallStep::Argument& argument) { return std::holds_alternative<double>(argument); };
  const auto is_new = [&](const Step& step) {
    const auto* call = std::get_if<HostCallStep>(&step);
    return call != nullptr &&
           (call->library->kind == Image::Kind::kLauncher || std::ranges::any_of(call->args, is_float));
  };
  return std::ranges::any_of(plan.steps(), is_new) || std::ranges::any_of(plan.alternatives(), needs_version_3);
}

/// The oldest version that can hold the Plan, which the most programs can read.
Format format_for(const Plan& plan) {
  Format format = kPlanFormat;
  if (!needs_version_3(plan)) format.version = plan.alternatives().empty() ? 1 : 2;
  return format;
}

using Images = std::vector<std::shared_ptr<const Image>>;

/// Bounds the memory and the time that a stored Plan costs, which its bytes do not: a term may take one byte there and
/// a hundred in memory, and an expression that many steps share is stored for each.
class Terms {
 public:
  void add(size_t count) {
    count_ += count;
    if (count_ > kMaxTerms) {
      throw InvalidArgument("a stored Plan may have ", kMaxTerms, " terms, counting its arguments and every use of a ",
                            "size; split the op, or work sizes out in the kernel");
    }
  }
  void add(const Expr& expr) {
    add(size_t{1});
    if (expr.kind() < Expr::Kind::kAdd) return;
    add(expr.left());
    add(expr.right());
  }

 private:
  static constexpr size_t kMaxTerms = size_t{1} << 21;
  size_t count_ = 0;
};

class PlanWriter {
 public:
  explicit PlanWriter(const Format& format) : out_(format), has_alternatives_(format.version >= 2) {}

  std::string write(const Plan& plan) && {
    put(plan);
    if (has_alternatives_) list(plan.alternatives());
    return std::move(out_).finish();
  }

 private:
  void put(const Plan& plan) {
    out_.text(plan.name());
    list(plan.buffers());
    list(plan.guards().pending());
    list(plan.steps());
  }
  template <class Range>
  void list(const Range& items) {
    terms_.add(items.size());
    out_.count(items.size());
    for (const auto& item : items) put(item);
  }
  template <class... Types>
  void put(const std::variant<Types...>& value) {
    out_.count(value.index());
    std::visit([this](const auto& typed) { this->put(typed); }, value);
  }
  void put(int64_t value) { out_.integer(value); }
  void put(double value) { out_.integer(std::bit_cast<int64_t>(value)); }
  void put(const Expr& expr) {
    terms_.add(expr);
    expr.write(out_);
  }
  void put(const Dim3& dims) {
    for (const Expr& dim : dims.all()) put(dim);
  }
  void put(const Buffer& buffer) {
    out_.choice(buffer.role);
    out_.text(buffer.name);
    out_.choice(buffer.dtype);
    list(buffer.shape);
    out_.integer(buffer.alias.value_or(-1));
    out_.integer(buffer.alignment_bytes);
  }
  void put(const Guard& guard) {
    put(guard.condition.value());
    out_.text(guard.message);
    list(guard.values);
  }
  void put(const Guard::Values::value_type& value) {
    out_.text(value.first);
    put(value.second);
  }
  void put(const Pointer& pointer) {
    out_.integer(pointer.buffer);
    put(pointer.offset_bytes);
    out_.choice(pointer.dtype);
  }
  void put(const Scalar& scalar) {
    out_.choice(scalar.dtype);
    put(scalar.value);
  }
  void put(const TensorMap& map) {
    put(map.base);
    list(map.shape);
    list(map.strides_bytes);
    list(map.box);
    out_.integer(map.swizzle_bytes);
    out_.integer(map.l2_promotion_bytes);
    out_.choice(map.fill_nan);
    out_.choice(map.overhangs);
  }
  void put(const PackedArgument::Field& field) {
    out_.integer(field.offset_bytes);
    put(field.value);
  }
  void put(const PackedArgument& argument) {
    out_.integer(argument.size_bytes);
    list(argument.fields);
  }
  /// An image is stored where it is first used, and by its number after that.
  void put(const std::shared_ptr<const Image>& image) {
    const auto found = std::ranges::find_if(images_, [&](const auto& seen) { return seen->digest == image->digest; });
    out_.integer(found - images_.begin());
    if (found != images_.end()) return;
    images_.push_back(image);
    out_.choice(image->kind);
    out_.text(image->arch.name());
    out_.text(image->bytes);
  }
  void put(const FillStep& step) {
    out_.integer(step.buffer);
    out_.integer(step.pattern_bytes);
    out_.integer(step.pattern);
  }
  void put(const CopyStep& step) {
    out_.integer(step.to);
    out_.integer(step.from);
  }
  void put(const LaunchStep& step) {
    out_.text(step.kernel.name);
    out_.text(step.kernel.symbol);
    put(step.kernel.image);
    out_.integer(step.kernel.static_smem_bytes);
    out_.integer(step.kernel.max_threads);
    put(step.shape.grid);
    put(step.shape.block);
    put(step.shape.cluster);
    put(step.shape.smem_bytes);
    out_.choice(step.shape.programmatic);
    list(step.args);
  }
  void put(const HostCallStep& step) {
    out_.text(step.name);
    put(step.library);
    list(step.args);
  }

  ArchiveWriter out_;
  bool has_alternatives_;
  Terms terms_;
  Images images_;
};

// Braced initializers are evaluated left to right, which these methods rely on.
class PlanReader {
 public:
  explicit PlanReader(std::string_view bytes) : in_(kPlanFormat, bytes) {}

  Plan read() && {
    Plan plan = one_plan();
    for (size_t left = in_.version() >= 2 ? count(kMaxAlternatives) : 0; left > 0; --left) {
      plan.add_alternative(one_plan());
    }
    in_.finish();
    return plan;
  }

 private:
  Plan one_plan() {
    Plan plan(in_.text());
    for (size_t left = count(kMaxBuffers); left > 0; --left) add_buffer(plan);
    const std::vector<Guard> guards = list(kMaxGuards, &PlanReader::guard);
    for (size_t left = count(kMaxSteps); left > 0; --left) plan.add_step(step());
    // The stored guards include those that adding the buffers and steps has just made again.
    plan.guards() = Guards(plan.name());
    for (const Guard& stored : guards) plan.require(stored.condition, stored.message, stored.values);
    return plan;
  }
  size_t count(size_t limit) {
    const size_t items = in_.count(limit);
    terms_.add(items);
    return items;
  }
  template <class Item>
  std::vector<Item> list(size_t limit, Item (PlanReader::*item)()) {
    std::vector<Item> items;
    for (size_t left = count(limit); left > 0; --left) items.push_back((this->*item)());
    return items;
  }
  int64_t integer() { return in_.integer(); }
  int index() { return static_cast<int>(in_.count(kMaxBuffers)); }
  DType dtype() { return in_.choice(kLastDType); }
  Expr expr() {
    Expr value = Expr::read(in_);
    terms_.add(value);
    return value;
  }
  Shape shape() { return list(kMaxRank, &PlanReader::expr); }
  Dim3 dim3() { return {expr(), expr(), expr()}; }

  void add_buffer(Plan& plan) {
    const auto role = in_.choice(Buffer::Role::kScratch);
    const std::string name = in_.text();
    const DType type = dtype();
    const Spec spec{.shape = shape(), .dtype = type};
    const auto alias = static_cast<int>(in_.integer(-1, kMaxBuffers));
    if (role == Buffer::Role::kInput) plan.add_input(name, spec);
    if (role == Buffer::Role::kOutput) plan.add_output(name, spec, alias < 0 ? std::nullopt : std::optional(alias));
    if (role == Buffer::Role::kScratch) plan.add_scratch(name, spec);
    plan.require_aligned(plan.buffers().back(), integer());
  }
  Guard::Values::value_type guard_value() { return {in_.text(), expr()}; }
  Guard guard() { return {Condition(expr()), in_.text(), list(kMaxGuardValues, &PlanReader::guard_value)}; }
  Pointer pointer() { return {index(), expr(), dtype()}; }
  Scalar scalar() {
    const DType type = dtype();
    if (in_.flag()) return {type, std::bit_cast<double>(integer())};
    return {type, expr()};
  }
  TensorMap tensor_map() {
    return {pointer(), shape(),   shape(),    list(kMaxRank, &PlanReader::integer),
            integer(), integer(), in_.flag(), in_.flag()};
  }
  PackedArgument::Field field() {
    const int64_t offset = integer();
    const size_t kind = in_.count(2);
    if (kind == 0) return {offset, pointer()};
    if (kind == 1) return {offset, scalar()};
    return {offset, tensor_map()};
  }
  PackedArgument argument() { return {in_.integer(1, kMaxArgumentBytes), list(kMaxArgumentBytes, &PlanReader::field)}; }
  std::shared_ptr<const Image> image() {
    const size_t number = in_.count(images_.size());
    if (number == images_.size()) {
      const auto kind = in_.choice(in_.version() >= 3 ? Image::Kind::kLauncher : Image::Kind::kHostLibrary);
      const Arch arch = Arch::parse(in_.text());
      images_.push_back(Image::make(kind, arch, in_.text()));
    }
    return images_[number];
  }
  HostCallStep::Argument host_argument() {
    const size_t kind = in_.count(in_.version() >= 3 ? 3 : 1);
    if (kind == 0) return pointer();
    if (kind == 1) return expr();
    if (kind == 2) return std::bit_cast<double>(integer());
    return argument();
  }
  Step step() {
    const size_t kind = in_.count(3);
    if (kind == 3) return HostCallStep{in_.text(), image(), list(kMaxArgumentBytes, &PlanReader::host_argument)};
    if (kind == 0) return FillStep{index(), integer(), static_cast<uint32_t>(in_.count(UINT32_MAX))};
    if (kind == 1) return CopyStep{index(), index()};
    return LaunchStep{.kernel = {in_.text(), in_.text(), image(), {}, in_.integer(0, INT32_MAX), in_.integer(1, 1024)},
                      .shape = {dim3(), dim3(), dim3(), expr(), in_.flag()},
                      .args = list(kMaxArgumentBytes, &PlanReader::argument)};
  }

  ArchiveReader in_;
  Terms terms_;
  Images images_;
};

void check_size(size_t bytes) {
  if (bytes > kMaxPlanBytes) throw InvalidArgument("a Plan of ", bytes, " bytes passes the limit of ", kMaxPlanBytes);
}

}  // namespace

std::string Plan::serialize() const {
  std::string bytes = PlanWriter(format_for(*this)).write(*this);
  check_size(bytes.size());
  return bytes;
}

Plan Plan::deserialize(std::string_view bytes) {
  check_size(bytes.size());
  return PlanReader(bytes).read();
}

}  // namespace cubind
