#include "cubind/jit/layouts.h"

#include <algorithm>

#include "cubind/base/text.h"
#include "cubind/jit/debug_info.h"
#include "cubind/jit/signature.h"

namespace cubind {
namespace {

class LayoutReader {
  using enum DebugEntry::Tag;

 public:
  explicit LayoutReader(std::string_view ptx) : entries_(read_debug_info(ptx)) {}

  [[nodiscard]] std::vector<Parameter> parameters() const {
    std::vector<Parameter> parameters;
    const auto probe = std::ranges::find_if(entries_, [](const DebugEntries::value_type& each) {
      return each.second.tag == kVariable && each.second.name.find(kLayoutProbeName) != std::string::npos;
    });
    if (probe == entries_.end()) return parameters;
    for (const uint64_t child : type_of(type_of(probe->second)).children) {
      parameters.push_back(describe(type_of(entries_.at(child))));
    }
    return parameters;
  }

 private:
  /// Without typedefs and qualifiers.
  [[nodiscard]] const DebugEntry& type_of(const DebugEntry& entry) const {
    const auto found = entries_.find(entry.type);
    if (found == entries_.end()) return void_;
    const DebugEntry& type = found->second;
    const bool is_alias = type.tag == kTypedef || type.tag == kConst || type.tag == kVolatile || type.tag == kRestrict;
    return is_alias ? type_of(type) : type;
  }

  /// As the demangler writes it, for the types that are known by name.
  static std::string name_of_type(const DebugEntry& type) {
    if (type.name.starts_with("_Z")) return plain_name(type.name);
    const bool may_be_cutlass = type.tag != kBase && type.name.ends_with("_t");
    return may_be_cutlass ? "cutlass::" + type.name : type.name;
  }

  [[nodiscard]] std::vector<const DebugEntry*> members_of(const DebugEntry& type) const {
    std::vector<const DebugEntry*> members;
    for (const uint64_t key : type.children) {
      const DebugEntry& child = entries_.at(key);
      if ((child.tag == kMember || child.tag == kInheritance) && (child.offset_bytes || child.is_bit_field)) {
        members.push_back(&child);
      }
    }
    return members;
  }

  [[nodiscard]] Parameter describe(const DebugEntry& type) const {
    Parameter described{.size_bytes = type.tag == kPointer ? 8 : type.size_bytes};
    if (describe_value(described, name_of_type(type))) return described;
    if (type.tag == kPointer) {
      describe_target(described, type_of(type));
    } else if (type.tag == kEnum) {
      described.kind = Parameter::Kind::kInteger;
      described.is_enum = true;
    } else if (type.tag == kArray) {
      described = describe(type_of(type));
      for (size_t axis = type.children.size(); axis-- > 0;) {
        described = array_of(described, entries_.at(type.children[axis]).count);
      }
    } else if (type.tag == kStruct || type.tag == kClass) {
      const std::vector<const DebugEntry*> members = members_of(type);
      if (std::ranges::any_of(members, &DebugEntry::is_bit_field)) return described;
      described.kind = Parameter::Kind::kStruct;
      for (const DebugEntry* member : members) {
        Parameter& field = described.fields.emplace_back(describe(type_of(*member)));
        // The compiler makes a member of each base class.
        if (!member->name.empty() && !member->name.starts_with("__b_")) field.name = "." + member->name;
        field.offset_bytes = member->offset_bytes.value_or(0);
      }
    }
    return described;
  }

  static Parameter array_of(Parameter element, int64_t count) {
    Parameter array{.kind = Parameter::Kind::kStruct, .size_bytes = count * element.size_bytes};
    for (int64_t at = 0; at < count; ++at) {
      element.name = concat("[", at, "]");
      element.offset_bytes = at * element.size_bytes;
      array.fields.push_back(element);
    }
    return array;
  }

  void describe_target(Parameter& pointer, const DebugEntry& target) const {
    if (target.tag == kFunctionType || describe_pointer(pointer, name_of_type(target))) return;
    if (target.tag == kEnum && target.size_bytes <= 8) {
      pointer.is_enum = true;
      pointer.dtype = parse_dtype(concat("int", 8 * target.size_bytes));
      return;
    }
    std::vector<std::optional<DType>> numbers;
    list_numbers(target, numbers);
    const bool all_equal = !numbers.empty() && std::ranges::count(numbers, numbers[0]) == std::ssize(numbers);
    point_to_groups(pointer, all_equal ? numbers[0] : std::nullopt);
  }

  /// The types of the numbers that an object is made of, with nothing for a part that may hold any.
  void list_numbers(const DebugEntry& type, std::vector<std::optional<DType>>& numbers) const {
    if (Parameter named; describe_pointer(named, name_of_type(type))) {
      numbers.push_back(named.dtype);
    } else if (type.tag == kArray) {
      list_numbers(type_of(type), numbers);
    } else if (type.tag == kStruct || type.tag == kClass) {
      for (const DebugEntry* member : members_of(type))
        list_numbers(member->is_bit_field ? void_ : type_of(*member), numbers);
    } else {
      numbers.emplace_back();
    }
  }

  DebugEntries entries_;
  DebugEntry void_{.name = "void"};
};

bool takes_a_value(const Parameter& parameter) {
  return parameter.kind != Parameter::Kind::kStruct || std::ranges::any_of(parameter.fields, takes_a_value);
}

}  // namespace

std::string layout_expression(std::string_view kernel) {
  return concat("&", kLayoutProbeName, "<decltype(", kernel, ")>");
}

void add_layouts(std::vector<Parameter>& parameters, std::string_view ptx) {
  std::vector<Parameter> described = LayoutReader(ptx).parameters();
  if (described.size() != parameters.size()) return;
  for (size_t at = 0; at < parameters.size(); ++at) {
    Parameter& parameter = parameters[at];
    // Any value of its size does for an empty struct.
    if (parameter.dtype || described[at].size_bytes != parameter.size_bytes || !takes_a_value(described[at])) continue;
    described[at].type = std::move(parameter.type);
    parameter = std::move(described[at]);
  }
}

}  // namespace cubind
