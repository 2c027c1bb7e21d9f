#include "cubind/dispatch/partition.h"

#include <gtest/gtest.h>

#include "cubind/base/error.h"

namespace cubind {
namespace {

using Dims = std::vector<int64_t>;

/// A shared w [5], and x and out [6, 7, 8], whose last axis has four parts.
Partition make_partition() {
  const Spec x{{6, 7, 8}};
  const auto partition = Partition::make({Spec{{5}}, x, x}, 2, {{.parts = 4, .axes = {kShared, 2, 2}}}, 8);
  return Partition::deserialize(partition.value().serialize());  // NOLINT(bugprone-unchecked-optional-access)
}

std::vector<Dims> restored(const std::vector<Dims>& given) {
  std::vector<Tensor> tensors;
  tensors.reserve(given.size());
  for (const Dims& shape : given) tensors.push_back({.shape = shape});
  std::vector<Dims> shapes;
  make_partition().restore(tensors, 2, shapes);
  return shapes;
}

TEST(Partition, GivesAShardTheOpsOwnShapesAndOrder) {
  const Dims shard = {2, 1, 6, 7, 2};
  EXPECT_EQ(restored({shard, {5}, shard}), (std::vector<Dims>{{5}, {6, 7, 4}, {6, 7, 4}}));
}

TEST(Partition, RefusesAShardThatIsCutElsewhere) {
  const Dims whole = {4, 1, 6, 7, 2};
  EXPECT_THROW(restored({{4, 1, 3, 7, 2}, {5}, whole}), InvalidArgument);
  EXPECT_THROW(restored({whole, {3}, whole}), InvalidArgument);
  EXPECT_THROW(restored({whole, {5}, {4}}), InvalidArgument);
  EXPECT_THROW(restored({whole, {5}}), InvalidArgument);
}

/// x [rows, columns, 3], and its sum over the first two axes, which has `size` elements.
std::optional<Partition> summing(int64_t rows, int64_t columns, int64_t size, int64_t devices) {
  const std::vector<Split> splits = {{.parts = rows, .axes = {0, kShared}}, {.parts = columns, .axes = {1, kShared}}};
  return Partition::make({Spec{{rows, columns, 3}, DType::kFloat32}, Spec{{size}, DType::kFloat32}}, 1, splits,
                         devices);
}

Dims copies_of_sum(int64_t rows, int64_t columns, int64_t size, int64_t devices) {
  const auto partition = summing(rows, columns, size, devices);
  return partition ? partition->arrangements().at(1).shape : Dims{};
}

TEST(Partition, CutsASumOnlyWhereNoShardHasPadding) {
  EXPECT_EQ(copies_of_sum(64, 6, 5, 8), (Dims{8, 2, 5}));
  EXPECT_EQ(copies_of_sum(7, 12, 5, 6), (Dims{6, 5}));
  EXPECT_EQ(copies_of_sum(3, 7, 5, 6), Dims{});
}

TEST(Partition, LimitsTheCopiesOfALargeSum) { EXPECT_EQ(copies_of_sum(2, 64, 1 << 26, 8), (Dims{2, 4, 1 << 26})); }

TEST(Partition, ClearsTheCopiesOfASumThatAShardDoesNotWrite) {
  std::array<float, 20> sums{};
  const Dims x = {2, 2, 8, 3, 3};
  const Dims copies = {2, 2, 5};
  std::vector<Tensor> tensors = {{.shape = x}, {.data = sums.data(), .dtype = DType::kFloat32, .shape = copies}};
  std::vector<Dims> shapes;
  const std::string bytes = summing(64, 6, 5, 8).value().serialize();  // NOLINT(bugprone-unchecked-optional-access)
  const auto unwritten = Partition::deserialize(bytes).restore(tensors, 1, shapes);
  EXPECT_EQ(shapes, (std::vector<Dims>{{16, 6, 3}, {5}}));
  ASSERT_EQ(unwritten.size(), 1);
  EXPECT_EQ(unwritten[0].data, &sums[5]);
  EXPECT_EQ(unwritten[0].bytes, 60);
}

TEST(Partition, RefusesDamage) {
  const std::string bytes = make_partition().serialize();
  for (size_t at = 0; at < bytes.size(); ++at) {
    std::string changed = bytes;
    changed[at] ^= 1;
    EXPECT_THROW(Partition::deserialize(changed), Error);
    EXPECT_THROW(Partition::deserialize(bytes.substr(0, at)), Error);
  }
}

}  // namespace
}  // namespace cubind
