#include "cubind/plan/packing.h"

#include <algorithm>
#include <ranges>

#include "cubind/base/error.h"

namespace cubind {
namespace {

struct Layout {
  PackedArgument packed;
  int64_t alignment_bytes = 1;
};

int64_t align(int64_t offset, int64_t alignment) { return (offset + alignment - 1) / alignment * alignment; }

TensorMap with_strides(TensorMap map) {
  if (!map.strides_bytes.empty()) return map;
  for (size_t axis = 1; axis < map.shape.size(); ++axis) {
    map.strides_bytes.push_back(product(std::span(map.shape).subspan(axis)) * item_bytes(map.base.dtype));
  }
  return map;
}

bool is_float8(DType dtype) { return !is_integer(dtype) && item_bytes(dtype) == 1; }

/// How a struct is laid out where its declaration is not known.
struct LayoutRules {
  int64_t map_alignment_bytes = 64;
  bool has_vectors = false;  ///< Takes an inner struct of two or four equal numbers for a vector, such as float2.
};

bool could_be_vector(const Struct& inner) {
  const auto dtype_of = [](const Argument& field) {
    const auto* scalar = std::get_if<Scalar>(&field.value);
    return scalar != nullptr ? std::optional(scalar->dtype) : std::nullopt;
  };
  return (inner.fields.size() == 2 || inner.fields.size() == 4) &&
         std::ranges::all_of(inner.fields, [&](const Argument& field) {
           return dtype_of(field) && dtype_of(field) == dtype_of(inner.fields[0]);
         });
}

/// The names of all the fields that take a value.
void list_fields(const Parameter& declared, const std::string& path, std::vector<std::string>& paths) {
  if (declared.kind != Parameter::Kind::kStruct) paths.push_back(path.substr(path.starts_with('.') ? 1 : 0));
  for (const Parameter& field : declared.fields) list_fields(field, path + field.name, paths);
}

class Packer {
 public:
  Packer(Plan& plan, const Kernel& kernel, size_t position)
      : plan_(plan), kernel_(kernel), position_(position), parameter_(kernel.parameters[position]) {}

  PackedArgument pack(const Argument& argument) && {
    packed_.size_bytes = parameter_.size_bytes;
    if (parameter_.kind != Parameter::Kind::kStruct) {
      place_whole(argument, parameter_, 0);
      return std::move(packed_);
    }
    const auto* real = std::get_if<double>(&argument.value);
    const bool is_complex = parameter_.type.ends_with("complex<float>") || parameter_.type.ends_with("complex<double>");
    pending_.push_back(real != nullptr && is_complex ? Argument(Complex{.real = *real}) : argument);
    place_next(parameter_, 0);
    if (open_all()) refuse_count("more");
    return std::move(packed_);
  }

 private:
  [[noreturn]] void refuse(std::string_view why) const {
    const std::string field = path_.empty() ? "" : concat("field ", path_.substr(path_[0] == '.' ? 1 : 0), ": ");
    throw InvalidArgument(plan_.name(), ": argument ", position_, " of ", kernel_.name,
                          parameter_.type.empty() ? "" : concat(" is declared ", parameter_.type), ": ", field, why);
  }

  [[noreturn]] void refuse_count(std::string_view got) {
    constexpr size_t kMostShown = 32;
    std::vector<std::string> paths;
    list_fields(parameter_, "", paths);
    const size_t count = paths.size();
    if (count > kMostShown) {
      paths.resize(kMostShown);
      paths.emplace_back("...");
    }
    path_.clear();
    refuse(concat("it takes ", count, " values (", join(paths), "), but got ", got,
                  "; pass a tuple with one for each field, and none for padding"));
  }

  /// Puts its parts in the place of the next value, if that has any.
  bool open_next() {
    if (pending_.empty()) return false;
    std::vector<Argument> parts;
    if (auto* inner = std::get_if<Struct>(&pending_.back().value)) {
      parts = std::move(inner->fields);
    } else if (const auto* number = std::get_if<Complex>(&pending_.back().value)) {
      parts = {number->real, number->imaginary};
    } else {
      return false;
    }
    pending_.pop_back();
    std::ranges::move(parts | std::views::reverse, std::back_inserter(pending_));
    return true;
  }

  /// False if no number or pointer is left.
  bool open_all() {
    while (open_next()) {
    }
    return !pending_.empty();
  }

  /// Takes as many values as `declared` has fields. As in C, the braces of an inner struct may be left out.
  void place_next(const Parameter& declared, int64_t offset) {
    const bool is_map = !pending_.empty() && std::holds_alternative<TensorMap>(pending_.back().value);
    if (declared.kind != Parameter::Kind::kStruct || (is_map && declared.size_bytes == kTensorMapBytes)) {
      if (declared.kind == Parameter::Kind::kUnknown ? pending_.empty() : !open_all()) refuse_count("fewer");
      const Argument next = std::move(pending_.back());
      pending_.pop_back();
      place_whole(next, declared, offset);
      return;
    }
    if (declared.fields.empty()) return;
    if (!pending_.empty()) check_order(pending_.back(), declared);
    open_next();
    const size_t length = path_.size();
    for (const Parameter& field : declared.fields) {
      path_ += field.name;
      place_next(field, offset + field.offset_bytes);
      path_.resize(length);
    }
  }

  void check_order(const Argument& argument, const Parameter& declared) const {
    const auto* given = std::get_if<Struct>(&argument.value);
    if (given == nullptr || given->names.size() != declared.fields.size()) return;
    std::vector<std::string> names;
    for (const Parameter& field : declared.fields) names.push_back(field.name.substr(field.name.empty() ? 0 : 1));
    if (names != given->names && std::ranges::is_permutation(names, given->names)) {
      refuse(concat("its fields are (", join(names), "), but the tuple has (", join(given->names), "); reorder them"));
    }
  }

  void place_whole(const Argument& argument, const Parameter& declared, int64_t offset) {
    using enum Parameter::Kind;
    const auto& value = argument.value;
    const bool is_pointer = std::holds_alternative<Pointer>(value) || std::holds_alternative<NullPointer>(value);
    const std::optional<Argument> number = number_of(argument, declared);
    // A struct may keep an address in a uintptr_t.
    const bool is_address =
        is_pointer && !path_.empty() && declared.kind == kScalar && declared.dtype == DType::kUint64;
    const bool takes_number = declared.kind == kScalar || (declared.kind == kInteger && declared.is_enum);
    if (declared.kind == kPointer && !is_pointer) refuse("it takes a buffer, and got something else");
    if (takes_number && !is_address && (!number || std::holds_alternative<Complex>(value))) {
      refuse(concat("it takes a number, and got ", number ? "a complex one" : "something else"));
    }
    if (std::holds_alternative<TensorMap>(value) && offset % 64 != 0) {
      refuse(
          concat("a tensor map must be aligned to 64 bytes, but this is at byte ", offset, "; declare a CUtensorMap"));
    }
    const auto* pointer = std::get_if<Pointer>(&value);
    if (pointer != nullptr && declared.kind == kPointer) check_elements(*pointer, declared);
    for (PackedArgument::Field& field : fit(number.value_or(argument), declared).fields) {
      packed_.fields.push_back({offset + field.offset_bytes, std::move(field.value)});
    }
  }

  /// Lays a value out by its own types.
  [[nodiscard]] PackedArgument fit(const Argument& argument, const Parameter& declared) const {
    LayoutRules rules;
    PackedArgument packed = lay_out(argument, 0, rules).packed;
    // The hardware needs a tensor map aligned to 64 bytes, but cuda.h aligns it to 128. A struct's size tells which.
    if (packed.size_bytes < declared.size_bytes) {
      PackedArgument wider = lay_out(argument, 0, {.map_alignment_bytes = 128}).packed;
      if (wider.size_bytes == declared.size_bytes) {
        packed = std::move(wider);
        rules.map_alignment_bytes = 128;
      }
    }
    if (packed.size_bytes != declared.size_bytes) {
      refuse(concat("it has ", declared.size_bytes, " bytes, but the value passed has ", packed.size_bytes,
                    "; check the order of the arguments, and the types of a struct's fields"));
    }
    rules.has_vectors = true;
    const PackedArgument other = lay_out(argument, 0, rules).packed;
    constexpr auto kOffset = &PackedArgument::Field::offset_bytes;
    if (other.size_bytes == packed.size_bytes &&
        !std::ranges::equal(packed.fields, other.fields, {}, kOffset, kOffset)) {
      refuse(
          "its fields are not known, and an inner tuple lies elsewhere as a vector, such as float2, than as an array "
          "or a struct; pass one flat tuple, with zeros for any padding");
    }
    return packed;
  }

  /// A number takes the declared type. Where only a size is declared, it keeps its kind and takes that size.
  [[nodiscard]] std::optional<Argument> number_of(const Argument& argument, const Parameter& declared) const {
    using enum Parameter::Kind;
    const auto& value = argument.value;
    const int64_t size = declared.size_bytes;
    const std::optional<DType> dtype = declared.kind == kScalar ? declared.dtype : std::nullopt;
    const bool is_class = declared.kind == kUnknown && (!declared.type.empty() || !path_.empty());
    if (const auto* scalar = std::get_if<Scalar>(&value)) return converted(*scalar, declared);
    if (const auto* number = std::get_if<Complex>(&value)) {
      const DType part = number->part.value_or(size == 16 ? DType::kFloat64 : DType::kFloat32);
      return Complex{number->real, number->imaginary, part};
    }
    if (const auto* real = std::get_if<double>(&value)) {
      if (is_class) refuse("a plain float does not convert to that; pass a number or a struct that states its types");
      if (declared.kind == kInteger) refuse(concat("it takes an integer, and got the float ", *real));
      return Scalar{dtype.value_or(size == 8 ? DType::kFloat64 : DType::kFloat32), *real};
    }
    if (const auto* large = std::get_if<LargeUnsigned>(&value)) {
      if (dtype && !is_integer(*dtype)) return Scalar{*dtype, static_cast<double>(large->value)};
      if (size != 8 || dtype == DType::kInt64) {
        refuse(concat("the value ", large->value, " does not fit; declare an unsigned long long"));
      }
      return i64(static_cast<int64_t>(large->value));
    }
    const auto* integer = std::get_if<Expr>(&value);
    if (integer == nullptr) return std::nullopt;
    if (is_class && !path_.empty()) refuse("a number for a union or for bit-fields needs a type");
    const bool is_signed = !declared.is_enum || integer->known().value_or(-1) < 0;
    return Scalar{dtype.value_or(integer_dtype(size, is_signed)), *integer};
  }

  [[nodiscard]] Scalar converted(Scalar number, const Parameter& declared) const {
    if (declared.kind == Parameter::Kind::kInteger && declared.is_enum) {
      if (!is_integer(number.dtype)) refuse(concat("it takes an integer, and got a ", number.dtype));
      number.dtype = integer_dtype(declared.size_bytes, integer_range(number.dtype).lowest < 0);
    }
    if (declared.kind != Parameter::Kind::kScalar || !declared.dtype) return number;
    const DType dtype = *declared.dtype;
    if (is_integer(number.dtype) && !is_integer(dtype) && (is_float8(dtype) || !path_.empty())) {
      if (declared.size_bytes <= 2 && number.dtype == integer_dtype(declared.size_bytes, false))
        return number;  // Its bits.
      refuse(concat("it is ", dtype, ", but the value passed is ", number.dtype, "; pass a plain number or a float"));
    }
    number.dtype = dtype;
    return number;
  }

  void check_elements(const Pointer& pointer, const Parameter& declared) {
    const Buffer& buffer = plan_.buffer(pointer.buffer);
    if (declared.vector_bytes % item_bytes(pointer.dtype) != 0) {
      refuse(concat("the ", pointer.dtype, " elements of ", buffer.name, " do not fit that vector"));
    }
    if (declared.dtype && !takes(declared, *declared.dtype, pointer.dtype)) {
      refuse(concat(buffer.name, " is ", pointer.dtype, ", not ", *declared.dtype,
                    "; convert it, or launch a kernel for that type. To pass its bits, give a Pointer that dtype"));
    }
    if (declared.vector_bytes == 0) return;
    // A float3 is aligned as a float is.
    const int64_t alignment = std::min<int64_t>(declared.vector_bytes & -declared.vector_bytes, 16);
    plan_.require_aligned(buffer, alignment);
    plan_.require(pointer.offset_bytes % alignment == 0,
                  concat("argument ", position_, " of ", kernel_.name, " must be aligned to ", alignment, " bytes"),
                  {{"offset in bytes", pointer.offset_bytes}});
  }

  static bool takes(const Parameter& declared, DType element, DType given) {
    using enum DType;
    if (declared.points_to_groups) {
      if (given == kUint8) return true;
      if (given == kComplex64 || given == kComplex128) return element == (given == kComplex64 ? kFloat32 : kFloat64);
    }
    // C++ has no 16-bit float of its own, so kernels often take their bits.
    const bool size_decides = element == kUint16 || (declared.is_enum && is_integer(given));
    return size_decides ? item_bytes(element) == item_bytes(given) : element == given;
  }

  Layout lay_out(const Argument& argument, int depth, const LayoutRules& rules) const {
    const auto& value = argument.value;
    if (const auto* packed = std::get_if<PackedArgument>(&value)) {
      Layout whole{*packed, 8};
      for (PackedArgument::Field& field : whole.packed.fields) {
        if (auto* map = std::get_if<TensorMap>(&field.value)) *map = with_strides(*map);
      }
      return whole;
    }
    if (const auto* pointer = std::get_if<Pointer>(&value)) return {{8, {{0, *pointer}}}, 8};
    if (std::holds_alternative<NullPointer>(value)) return {{8, {}}, 8};
    if (const auto* map = std::get_if<TensorMap>(&value)) {
      return {{kTensorMapBytes, {{0, with_strides(*map)}}}, rules.map_alignment_bytes};
    }
    if (const auto* scalar = std::get_if<Scalar>(&value)) {
      return {{item_bytes(scalar->dtype), {{0, *scalar}}}, item_bytes(scalar->dtype)};
    }
    if (const auto* large = std::get_if<LargeUnsigned>(&value)) {
      return lay_out(i64(static_cast<int64_t>(large->value)), depth, rules);
    }
    if (const auto* number = std::get_if<Complex>(&value); number != nullptr && number->part) {
      const DType part = *number->part;
      const int64_t bytes = item_bytes(part);
      return {{2 * bytes, {{0, Scalar{part, number->real}}, {bytes, Scalar{part, number->imaginary}}}}, 2 * bytes};
    }
    const auto* fields = std::get_if<Struct>(&value);
    if (fields == nullptr) refuse("a number in a struct needs a type, since the declaration does not give one");
    if (depth >= kMaxStructDepth) refuse(concat("structs may nest ", kMaxStructDepth, " deep"));
    Layout whole;
    for (const Argument& field : fields->fields) {
      Layout part = lay_out(field, depth + 1, rules);
      const int64_t offset = align(whole.packed.size_bytes, part.alignment_bytes);
      for (PackedArgument::Field& leaf : part.packed.fields) {
        whole.packed.fields.push_back({offset + leaf.offset_bytes, std::move(leaf.value)});
      }
      whole.packed.size_bytes = offset + part.packed.size_bytes;
      whole.alignment_bytes = std::max(whole.alignment_bytes, part.alignment_bytes);
    }
    if (rules.has_vectors && could_be_vector(*fields)) {
      whole.alignment_bytes = std::min<int64_t>(whole.packed.size_bytes, 16);
    }
    whole.packed.size_bytes = std::max<int64_t>(1, align(whole.packed.size_bytes, whole.alignment_bytes));
    return whole;
  }

  Plan& plan_;
  const Kernel& kernel_;
  size_t position_;
  const Parameter& parameter_;
  std::vector<Argument> pending_;  ///< The values of a struct that have no place yet, with the next one last.
  std::string path_;               ///< Of the field that is being filled.
  PackedArgument packed_;
};

/// The arguments that give a kernel this buffer, in structs and tensor maps too.
int64_t uses_of(int buffer, const std::vector<PackedArgument>& packed) {
  const auto is_use = [&](const PackedArgument::Field& field) {
    const Pointer* pointer = pointer_in(field);
    return pointer != nullptr && pointer->buffer == buffer;
  };
  return std::ranges::count_if(packed,
                               [&](const PackedArgument& each) { return std::ranges::any_of(each.fields, is_use); });
}

/// Many kernels leave out const, so a writable input alone proves nothing. Beside an output that can only be read, and
/// holds garbage yet, it means that the two have changed places and the kernel would write to the caller's array.
void refuse_swap(const Plan& plan, const Kernel& kernel, const std::vector<Argument>& args,
                 const std::vector<PackedArgument>& packed) {
  if (!plan.steps().empty()) return;
  const Buffer* written = nullptr;
  const Buffer* read = nullptr;
  for (size_t position = 0; position < args.size(); ++position) {
    const auto* pointer = std::get_if<Pointer>(&args[position].value);
    const Parameter& parameter = kernel.parameters[position];
    if (pointer == nullptr || parameter.kind != Parameter::Kind::kPointer) continue;
    const Buffer& buffer = plan.buffer(pointer->buffer);
    if (!parameter.type.ends_with(" const*")) {
      if (buffer.role == Buffer::Role::kInput) written = &buffer;
    } else if (buffer.role == Buffer::Role::kOutput && !buffer.alias && uses_of(buffer.index, packed) == 1) {
      read = &buffer;
    }
  }
  if (written == nullptr || read == nullptr) return;
  throw InvalidArgument(plan.name(), ": ", kernel.name, " could write the input ", written->name,
                        " but only read the output ", read->name, "; check the order of the arguments");
}

}  // namespace

std::vector<PackedArgument> pack_arguments(Plan& plan, const Kernel& kernel, const std::vector<Argument>& args) {
  if (!kernel.why_not_launchable.empty()) throw InvalidArgument(plan.name(), ": ", kernel.why_not_launchable);
  if (args.size() != kernel.parameters.size()) {
    std::vector<std::string> declared;
    for (const Parameter& parameter : kernel.parameters) {
      declared.push_back(parameter.type.empty() ? concat(parameter.size_bytes, " bytes") : parameter.type);
    }
    throw InvalidArgument(plan.name(), ": ", kernel.name, " takes ", declared.size(), " arguments (", join(declared),
                          "), but got ", args.size(),
                          kernel.image && kernel.image->is_host_code() ? "; a stream is passed for you" : "");
  }
  std::vector<PackedArgument> packed;
  packed.reserve(args.size());
  for (size_t position = 0; position < args.size(); ++position) {
    packed.push_back(Packer(plan, kernel, position).pack(args[position]));
  }
  refuse_swap(plan, kernel, args, packed);
  return packed;
}

}  // namespace cubind
