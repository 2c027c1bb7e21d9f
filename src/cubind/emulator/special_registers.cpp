// The read-only registers that tell a thread where it is.
#include "cubind/emulator/cluster.h"

namespace cubind::emulator {
namespace {

const Grid& grid_of(const Warp& warp) { return warp.cluster.grid; }

using Triple = Coordinates (*)(const Warp&, int);

Coordinates thread_index(const Warp& warp, int lane) {
  const Coordinates& sizes = grid_of(warp).sizes.block;
  const auto index = static_cast<uint32_t>((warp.index - warp.block.first_warp) * kWarpLanes + lane);
  return index < sizes[0] ? Coordinates{index} : coordinates_of(index, sizes);
}
Coordinates block_size(const Warp& warp, int /*lane*/) { return grid_of(warp).sizes.block; }
Coordinates block_index(const Warp& warp, int /*lane*/) { return warp.block.place; }
Coordinates grid_size(const Warp& warp, int /*lane*/) { return grid_of(warp).sizes.grid; }
Coordinates cluster_size(const Warp& warp, int /*lane*/) { return grid_of(warp).sizes.cluster; }
Coordinates cluster_count(const Warp& warp, int /*lane*/) { return grid_of(warp).clusters; }
Coordinates cluster_index(const Warp& warp, int /*lane*/) {
  return coordinates_of(warp.cluster.index, grid_of(warp).clusters);
}
Coordinates index_in_cluster(const Warp& warp, int /*lane*/) {
  return coordinates_of(warp.block.rank, grid_of(warp).sizes.cluster);
}

template <Triple kTriple, int kAxis>
uint64_t axis_of(const Warp& warp, int lane) {
  return kTriple(warp, lane)[kAxis];
}

using SpecialTable = std::map<std::string, Special, std::less<>>;

template <Triple kTriple>
void add_axes(SpecialTable& table, const std::string& name) {
  table.insert(
      {{name + ".x", axis_of<kTriple, 0>}, {name + ".y", axis_of<kTriple, 1>}, {name + ".z", axis_of<kTriple, 2>}});
}

/// The driver gives a cooperative launch the address of its barrier in two of the %envreg.
uint64_t grid_barrier(const Warp& warp) { return grid_of(warp).sizes.cooperative ? base_of(kGridBarrierWindow) : 0; }

const SpecialTable* special_table() {
  using Value = uint64_t;
  auto* table = new SpecialTable{
      {"%laneid", [](const Warp&, int lane) -> Value { return lane; }},
      {"%lanemask_eq", [](const Warp&, int lane) -> Value { return only_lane(lane); }},
      {"%lanemask_lt", [](const Warp&, int lane) { return low_bits(lane); }},
      {"%lanemask_le", [](const Warp&, int lane) { return low_bits(lane + 1); }},
      {"%lanemask_ge", [](const Warp&, int lane) { return ~low_bits(lane); }},
      {"%lanemask_gt", [](const Warp&, int lane) { return ~low_bits(lane + 1); }},
      {"%warpid", [](const Warp& warp, int) -> Value { return warp.index - warp.block.first_warp; }},
      {"%nwarpid", [](const Warp&, int) -> Value { return 64; }},
      {"%nsmid", [](const Warp& warp, int) -> Value { return grid_of(warp).gpu.sm_count; }},
      {"%smid",
       [](const Warp& warp, int) -> Value {
         return (Value{warp.cluster.index} * grid_of(warp).cluster_blocks + warp.block.rank) %
                grid_of(warp).gpu.sm_count;
       }},
      {"%gridid", [](const Warp&, int) -> Value { return 1; }},
      {"%cluster_ctarank", [](const Warp& warp, int) -> Value { return warp.block.rank; }},
      {"%cluster_nctarank", [](const Warp& warp, int) -> Value { return grid_of(warp).cluster_blocks; }},
      {"%is_explicit_cluster", [](const Warp& warp, int) -> Value { return grid_of(warp).cluster_blocks > 1 ? 1 : 0; }},
      {"%dynamic_smem_size", [](const Warp& warp, int) -> Value { return grid_of(warp).sizes.smem_bytes; }},
      {"%reserved_smem_offset_1", group_scratch},
      {"%envreg1", [](const Warp& warp, int) { return grid_barrier(warp) >> 32; }},
      {"%envreg2", [](const Warp& warp, int) { return grid_barrier(warp); }},
  };
  add_axes<thread_index>(*table, "%tid");
  add_axes<block_size>(*table, "%ntid");
  add_axes<block_index>(*table, "%ctaid");
  add_axes<grid_size>(*table, "%nctaid");
  add_axes<cluster_index>(*table, "%clusterid");
  add_axes<cluster_count>(*table, "%nclusterid");
  add_axes<index_in_cluster>(*table, "%cluster_ctaid");
  add_axes<cluster_size>(*table, "%cluster_nctaid");
  return table;
}

}  // namespace

Special special_register(std::string_view name) {
  static const SpecialTable* table = special_table();
  const auto found = table->find(name);
  return found == table->end() ? nullptr : found->second;
}

uint64_t shared_base(const Warp& warp, int /*lane*/) { return static_cast<uint64_t>(warp.block.rank) << kRankShift; }

uint64_t group_scratch(const Warp& warp, int lane) { return shared_base(warp, lane) + kGroupScratch.offset; }

}  // namespace cubind::emulator
