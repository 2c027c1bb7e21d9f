// TMA's copies of boxes, and the descriptors that kernels make for themselves.
#include <cstring>

#include "cubind/emulator/instructions/copy.h"
#include "cubind/emulator/report.h"
#include "cubind/emulator/tensor_map.h"

namespace cubind::emulator {
namespace {

using BoxOrigin = std::array<int64_t, kMaxTensorRank>;

Type element_of(const Descriptor& map) { return *find_type(kDescriptorTypes.at(map.element)); }

/// The bytes from one row of a box to the next in shared memory.
uint64_t pitch_of(const Descriptor& map) {
  return map.swizzle == 0 ? uint64_t{map.box[0]} * element_of(map).bytes() : uint64_t{16} << map.swizzle;
}

bool is_sound(const Descriptor& map, size_t rank) {
  if (map.last_axis + 1 != rank || map.element >= kDescriptorTypes.size() || map.swizzle > 3) return false;
  const uint64_t row_bytes = uint64_t{map.box[0]} * element_of(map).bytes();
  uint64_t bytes = pitch_of(map);
  for (size_t axis = 0; axis < rank; ++axis) {
    if (map.box.at(axis) < 1 || map.box.at(axis) > 256) return false;
    if (axis > 0) bytes *= map.box.at(axis);
  }
  return row_bytes % kPieceBytes == 0 && row_bytes <= pitch_of(map) && bytes <= 1 << 20;
}

/// A load fills what lies outside the tensor, and a store leaves out the pieces that lie wholly outside.
std::vector<Piece> pieces_of(const Descriptor& map, const BoxOrigin& origin, uint64_t shared, bool is_load) {
  const int64_t element_bytes = element_of(map).bytes();
  const uint64_t pitch = pitch_of(map);
  int64_t rows = 1;
  for (uint32_t axis = 1; axis <= map.last_axis; ++axis) rows *= map.box.at(axis);
  std::vector<Piece> pieces;
  for (int64_t row = 0; row < rows; ++row) {
    uint64_t start = map.base;
    bool is_inside = true;
    int64_t rest = row;
    for (uint32_t axis = 1; axis <= map.last_axis; rest /= map.box.at(axis++)) {
      const int64_t index = origin.at(axis) + rest % map.box.at(axis);
      is_inside = is_inside && index >= 0 && index < map.shape.at(axis);
      start += index * map.strides_bytes.at(axis - 1);
    }
    for (int64_t column = 0; column < map.box[0] * element_bytes; column += kPieceBytes) {
      const int64_t offset = origin[0] * element_bytes + column;
      const int64_t left = is_inside && offset >= 0 ? map.shape[0] * element_bytes - offset : 0;
      const auto bytes = static_cast<int>(std::clamp<int64_t>(left, 0, kPieceBytes));
      const uint64_t place = swizzled(shared + row * pitch + column, uint64_t{16} << map.swizzle);
      if (is_load) pieces.push_back({place, start + offset, kPieceBytes, bytes});
      if (!is_load && bytes > 0) pieces.push_back({start + offset, place});
    }
  }
  return pieces;
}

template <bool kReduces>
Action copy_box(Decoder& decoder) {
  const int last_axis = decoder.take_one({"1d", "2d", "3d", "4d", "5d"});
  decoder.take("tile");
  const BulkCopy copy(decoder, kReduces, 2);
  const bool is_load = copy.to == Space::kShared;
  const Address shared = decoder.address(is_load ? 0 : 1, Space::kShared);
  const Address descriptor = decoder.address(is_load ? 1 : 0, Space::kGeneric);
  const std::vector<Term>& parts = decoder.term(is_load ? 1 : 0).parts;
  decoder.require(last_axis >= 0 && parts.size() == 2 && std::ssize(parts[1].parts) == last_axis + 1);
  std::vector<Row> coordinates;
  for (const Term& term : parts[1].parts) coordinates.push_back(decoder.source(term));
  return [=](Warp& warp) {
    for (const int lane : Lanes(warp.active)) {
      Descriptor map{};
      const Place place = Access(warp, descriptor.space, kReads).find(lane, descriptor.in(warp, lane), sizeof(map), 16);
      std::memcpy(&map, place.data, sizeof(map));
      if (!is_sound(map, coordinates.size())) {
        fail(warp, lane, Fault::kMisuse,
             concat("needs a tensor map of ", coordinates.size(), " dimensions, but has none"));
      }
      BoxOrigin origin{};
      for (size_t axis = 0; axis < coordinates.size(); ++axis)
        origin.at(axis) = static_cast<int32_t>(warp[coordinates[axis]][lane]);
      const Type type = element_of(map);
      if (origin[0] * type.bytes() % kPieceBytes != 0) {
        fail(warp, lane, Fault::kMisaligned,
             concat("starts a box at element ", origin[0], ", which is not at a multiple of 16 bytes"));
      }
      if (!is_load && std::ranges::min(origin) < 0)
        fail(warp, lane, Fault::kMisuse, "stores a box at a negative coordinate");
      const uint64_t start = shared.in(warp, lane);
      static_cast<void>(Access(warp, Space::kShared, is_load ? kWrites : kReads).find(lane, start, kPieceBytes, 128));
      copy.start(warp, lane, pieces_of(map, origin, start, is_load), type, map.fills_nan != 0 ? 0x7FF77FF77FF77FF7 : 0);
    }
  };
}

Action replace_descriptor_field(Decoder& decoder) {
  const int field = decoder.take_one({"global_address", "global_stride", "global_dim", "box_dim", "rank", "elemtype",
                                      "swizzle_mode", "fill_mode", "interleave_layout", "element_stride"});
  decoder.ignore({"tile", "b1024", "b32", "b64"});
  const int64_t axis = decoder.count() == 3 ? decoder.constant(1) : 0;
  decoder.require(field >= 0 && axis >= 0 && axis < kMaxTensorRank - (field == 1 ? 1 : 0));
  const Address address = decoder.address(0, decoder.space());
  return
      [=, source = decoder.source(decoder.count() - 1)](Warp& warp) {
        for (const int lane : Lanes(warp.active)) {
          const uint64_t value = warp[source][lane];
          const Place place =
              Access(warp, address.space, kWrites).find(lane, address.in(warp, lane), sizeof(Descriptor), 16);
          const auto lock = place.locked();
          Descriptor map{};
          std::memcpy(&map, place.data, sizeof(map));
          if (field < 2) {
            (field == 0 ? map.base : map.strides_bytes.at(axis)) = value;
          } else if (field < 8) {
            *std::array{&map.shape.at(axis), &map.box.at(axis), &map.last_axis,
                        &map.element,        &map.swizzle,      &map.fills_nan}[field - 2] = value;
          } else if (static_cast<uint32_t>(value) != (field == 8 ? 0 : 1)) {
            throw Unsupported("the emulator does not know tensor maps that interleave or skip elements");
          }
          std::memcpy(place.data, &map, sizeof(map));
        }
      };
}

Action publish_descriptor(Decoder& decoder) {
  decoder.ignore({""});
  decoder.instruction.is_aligned = true;
  return [to = decoder.address(0, Space::kGlobal), from = decoder.address(1, Space::kShared)](Warp& warp) {
    const int lane = first_lane(warp.active);
    const Place source =
        Access(warp, from.space, kReads).find(lane, from.in(warp, lane), kTensorMapBytes, kTensorMapBytes);
    Access(warp, to.space, kWrites).store(lane, to.in(warp, lane), source.data, kTensorMapBytes);
  };
}

}  // namespace

Opcodes tensor_map_opcodes() {
  return {
      {"cp.async.bulk.tensor", copy_box<false>},
      {"cp.reduce.async.bulk.tensor", copy_box<true>},
      {"tensormap.cp_fenceproxy", publish_descriptor},
      {"tensormap.replace", replace_descriptor_field},
  };
}

}  // namespace cubind::emulator
