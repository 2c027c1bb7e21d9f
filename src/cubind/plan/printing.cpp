// A Plan as text, for people.
#include "cubind/base/text.h"
#include "cubind/plan/plan.h"

namespace cubind {
namespace {

std::string show(const Dim3& dims) {
  const std::array<Expr, 3> all = dims.all();
  if (dims.z.known() != 1) return concat("(", join(all), ")");
  return dims.y.known() == 1 ? concat(dims.x) : concat("(", dims.x, ", ", dims.y, ")");
}

std::string show(const Plan& /*plan*/, const Expr& number) { return concat(number); }

std::string show(const Plan& /*plan*/, double number) { return concat(number); }

std::string show(const Plan& plan, const Pointer& pointer) {
  const std::string& name = plan.buffer(pointer.buffer).name;
  return pointer.offset_bytes.known() == 0 ? name : concat(name, " + ", pointer.offset_bytes, " bytes");
}

std::string show(const Plan& plan, const PackedArgument& argument) {
  std::vector<std::string> fields;
  for (const PackedArgument::Field& field : argument.fields) {
    if (const auto* pointer = std::get_if<Pointer>(&field.value)) {
      fields.push_back(show(plan, *pointer));
    } else if (const auto* map = std::get_if<TensorMap>(&field.value)) {
      fields.push_back(concat("tensor_map(", show(plan, map->base), ", shape=[", join(map->shape), "], box=[",
                              join(map->box), "], swizzle=", map->swizzle_bytes, ")"));
    } else {
      fields.push_back(
          std::visit([](const auto& value) { return concat(value); }, std::get<Scalar>(field.value).value));
    }
  }
  if (fields.empty()) return "null";
  return fields.size() == 1 ? fields.front() : concat("{", join(fields), "}");
}

void print(std::ostream& stream, const Plan& plan, const LaunchStep& step) {
  std::vector<std::string> args;
  for (const PackedArgument& argument : step.args) args.push_back(show(plan, argument));
  const LaunchShape& shape = step.shape;
  stream << "launch  " << step.kernel.name << "(" << join(args) << ")\n          grid=" << show(shape.grid)
         << " block=" << show(shape.block);
  if (product(shape.cluster.all()).known() != 1) stream << " cluster=" << show(shape.cluster);
  if (shape.smem_bytes.known() != 0) stream << " smem_bytes=" << shape.smem_bytes;
  if (shape.programmatic) stream << " programmatic";
  const Image& image = *step.kernel.image;
  stream << " [" << image.arch.name() << (image.kind == Image::Kind::kPtx ? " PTX, " : " cubin, ") << image.bytes.size()
         << " bytes]";
}

void print(std::ostream& stream, const Plan& plan, const HostCallStep& step) {
  std::vector<std::string> args = {"stream"};
  for (const HostCallStep::Argument& argument : step.args) {
    args.push_back(std::visit([&](const auto& typed) { return show(plan, typed); }, argument));
  }
  stream << "call    " << step.name << "(" << join(args) << ") [" << step.library->arch.name() << " host library, "
         << step.library->bytes.size() << " bytes]";
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Plan& plan) {
  constexpr std::array<std::string_view, 3> kRoles = {"input   ", "output  ", "scratch "};
  stream << "Plan " << plan.name();
  for (const Buffer& buffer : plan.buffers()) {
    stream << "\n  " << kRoles.at(static_cast<size_t>(buffer.role)) << buffer.name << ": " << buffer;
    if (buffer.alias) stream << ", in place of " << plan.buffer(*buffer.alias).name;
  }
  for (const Guard& guard : plan.guards().pending()) stream << "\n  guard   on failure: " << guard.message;
  for (const Step& step : plan.steps()) {
    stream << "\n  ";
    if (const auto* fill = std::get_if<FillStep>(&step)) {
      stream << "fill    " << plan.buffer(fill->buffer).name << " with " << concat(std::hex, "0x", fill->pattern);
    } else if (const auto* copy = std::get_if<CopyStep>(&step)) {
      stream << "copy    " << plan.buffer(copy->from).name << " to " << plan.buffer(copy->to).name;
    } else if (const auto* call = std::get_if<HostCallStep>(&step)) {
      print(stream, plan, *call);
    } else {
      print(stream, plan, std::get<LaunchStep>(step));
    }
  }
  for (const Plan& alternative : plan.alternatives()) {
    std::vector<std::string> launches;
    for (const Step& step : alternative.steps()) {
      const auto* launch = std::get_if<LaunchStep>(&step);
      if (launch == nullptr) continue;
      launches.push_back(concat(launch->kernel.name, " in clusters of ", show(launch->shape.cluster)));
    }
    stream << "\n  or, on a stream with fewer SMs together: " << join(launches);
  }
  return stream;
}

}  // namespace cubind
