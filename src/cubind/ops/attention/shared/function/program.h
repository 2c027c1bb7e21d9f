// The scalar IR of score and mask functions: a list of nodes, each of which reads only earlier ones.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "cubind/ops/attention/shared/function/scalar.cuh"

namespace cubind::attention::ir {

/// Of one function, as it is stored. What is derived from it may have more nodes.
inline constexpr int kMaxNodes = 4096;
inline constexpr int kMaxCaptured = 16;
inline constexpr int kMaxIndices = 4;

/// No constant is a kLong: one is computed from integers.
enum class Type : uint8_t { kBool, kInt, kFloat, kLong };

/// A node's place in its Program.
using Id = int;
inline constexpr Id kNone = -1;

/// The leaves that a node depends on, as bits. kOnDiagonal is for query - key, and implies neither of the two.
enum Dependence : uint8_t { kOnBatch = 1, kOnHead = 2, kOnQuery = 4, kOnKey = 8, kOnDiagonal = 16, kOnScore = 32 };

/// How often a node has to be computed. The operands of a node have its label, or kHead, unless it is kElement.
enum class Label : uint8_t { kHead, kRow, kColumn, kDiagonal, kElement };

struct Node {
  Kind kind = Kind::kConstant;
  Type type = Type::kInt;
  std::vector<Id> operands;
  int32_t bits = 0;  ///< A constant's value: 0 or 1, an integer, or the bits of a float.
  int array = 0;     ///< For kIndex and kLoad.
  int axis = 0;      ///< For kIndex.
  uint8_t on = 0;    ///< Dependences.

  [[nodiscard]] Label label() const;
  auto operator<=>(const Node&) const = default;
};

/// The name of a Kind in the stored form. Its function in scalar.cuh has it too.
std::string_view name_of(Kind kind);
std::optional<Kind> kind_named(std::string_view name);
/// As C++ spells it.
std::string_view name_of(Type type);

/// Its methods check types, fold constants, and never add a node twice. So a Program that exists is sound.
class Program {
 public:
  [[nodiscard]] const Node& operator[](Id id) const { return nodes_[id]; }
  [[nodiscard]] int size() const { return static_cast<int>(nodes_.size()); }

  Id leaf(Kind kind);
  Id constant(Type type, int32_t bits);
  Id integer(int32_t value) { return constant(Type::kInt, value); }
  Id real(float value);
  /// Any kind but leaves, kIndex and kLoad. An integer sum in which query and key cancel is rewritten with kDiagonal.
  Id apply(Kind kind, std::vector<Id> operands);
  /// It wraps each index in a kIndex, so no load can leave its array.
  Id load(int array, Type type, std::span<const Id> indices);

  [[nodiscard]] bool is_real(Id id, float value) const;
  /// The nodes that `roots` need, themselves included, in rising order. kNone is skipped.
  [[nodiscard]] std::vector<Id> needed_by(std::span<const Id> roots) const;

 private:
  /// An integer node as queries * query + keys * key + rest, where rest has the label kHead.
  struct Affine {
    int32_t queries = 0, keys = 0;
    Id rest = kNone;
  };

  Id add(Node node);
  Id simplified(const Node& node);
  Id with_diagonal(const Node& node);
  Affine affine(Id id);
  Affine combined(const Node& node);

  std::vector<Node> nodes_;
  std::map<Node, Id> ids_;
  std::map<Id, Affine> affine_;
};

}  // namespace cubind::attention::ir
