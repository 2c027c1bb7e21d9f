// Loads, stores and fences.
#include "cubind/emulator/instructions/memory.h"

#include <cstring>

namespace cubind::emulator {
namespace {

constexpr Type kB128{.bits = 128};

std::array<Term, 2> halves_of(Decoder& decoder, size_t operand, int length) {
  const Term& whole = decoder.term(operand);
  decoder.require(length == 1 && whole.kind == Term::Kind::kName);
  Term upper = whole;
  upper.shift = kB64.bits;
  return {whole, upper};
}

}  // namespace

VectorBytes VectorRows::read(Warp& warp, int lane) const {
  std::array<std::byte, kMaxVectorBytes + sizeof(uint64_t)> padded{};
  for (size_t at = 0; at < rows.size(); ++at)
    std::memcpy(&padded[at * type.bytes()], &warp[rows[at]][lane], sizeof(uint64_t));
  VectorBytes bytes;
  std::memcpy(bytes.data(), padded.data(), bytes.size());
  return bytes;
}

void VectorRows::write(Warp& warp, int lane, const std::byte* bytes) const {
  for (const Row row : rows) {
    uint64_t value = 0;
    if (type.bytes() == 4) {
      std::memcpy(&value, bytes, 4);
    } else {
      std::memcpy(&value, bytes, type.bytes());
    }
    warp[row][lane] = type.count == 1 ? type.extend(value) : value;
    bytes += type.bytes();
  }
}

Type access_type(Decoder& decoder) { return decoder.take("b128") ? kB128 : decoder.type(); }

VectorRows vector_source(Decoder& decoder, size_t operand, Type type, int length) {
  if (type == kB128) {
    const auto halves = halves_of(decoder, operand, length);
    return {kB64, {decoder.source(halves[0]), decoder.source(halves[1])}};
  }
  decoder.require(type.bytes() * length <= kMaxVectorBytes);
  return {type, decoder.sources(operand, length, type)};
}

VectorRows vector_target(Decoder& decoder, size_t operand, Type type, int length) {
  if (type == kB128) {
    const auto halves = halves_of(decoder, operand, length);
    return {kB64, {decoder.target(halves[0]), decoder.target(halves[1])}};
  }
  decoder.require(type.bytes() * length <= kMaxVectorBytes);
  return {type, decoder.targets(operand, length)};
}

MemoryOrder::MemoryOrder(Decoder& decoder) {
  const int order = decoder.take_one({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"});
  const int scope = decoder.take_one({"cta", "cluster", "gpu", "sys", "gl"});
  const int cache = decoder.take_one({"cg", "cv", "ca", "cs", "lu", "wb", "wt"});
  is_strong = order > 0 || cache == 1;
  releases = order > 3;
  spans_grid = scope < 0 || scope > 1;
  decoder.ignore({"L1::", "L2::", "mmio", "nc"});
}

namespace {

Action load_vector(Decoder& decoder) {
  const MemoryOrder order(decoder);
  const Address address = decoder.address(1, decoder.space());
  const VectorRows targets = vector_target(decoder, 0, access_type(decoder), decoder.vector());
  return [=, bytes = targets.bytes()](Warp& warp) {
    const Access access(warp, address.space, kReads | (order.is_strong ? kStrong : 0));
    if (address.space == Space::kParam && warp.active == kAllLanes &&
        std::all_of(warp[address.base], warp[address.base] + kWarpLanes, [&](uint64_t base) {
          return base == warp[address.base][0] && window_of(base) == kArgumentWindow;
        })) {
      targets.write(warp, 0, access.find(0, address.in(warp, 0), bytes, bytes).data);
      for (const Row row : targets.rows) std::fill_n(warp[row] + 1, kWarpLanes - 1, warp[row][0]);
      return;
    }
    uint64_t from = 0;
    for (const int lane : Lanes(warp.active)) {
      from = address.in(warp, lane);
      access.update(lane, from, bytes, [&](const std::byte* data) { targets.write(warp, lane, data); });
    }
    if (order.is_strong) access.acquire(from, warp[targets.rows[0]][first_lane(warp.active)]);
  };
}

Action store_vector(Decoder& decoder) {
  const MemoryOrder order(decoder);
  const Address address = decoder.address(0, decoder.space());
  const VectorRows sources = vector_source(decoder, 1, access_type(decoder), decoder.vector());
  return [=](Warp& warp) {
    if (order.releases) release_by_fence(warp, order.spans_grid);
    const Access access(warp, address.space, kWrites | (order.is_strong ? kStrong : 0));
    for (const int lane : Lanes(warp.active)) {
      access.store(lane, address.in(warp, lane), sources.read(warp, lane).data(), sources.bytes());
    }
  };
}

Action move_b128(Decoder& decoder) {
  const auto rows_of = [&](size_t operand, const auto& find_rows) {
    const auto parts = static_cast<int>(decoder.parts(operand).size());
    decoder.require(parts == 1 || parts == 2 || parts == 4);
    return find_rows(decoder, operand, Type{.bits = kB128.bits / parts}, parts);
  };
  return [targets = rows_of(0, vector_target), sources = rows_of(1, vector_source)](Warp& warp) {
    for (const int lane : Lanes(warp.active)) targets.write(warp, lane, sources.read(warp, lane).data());
  };
}

Action fence_memory(Decoder& decoder) {
  decoder.ignore({"sync_restrict"});
  decoder.space();
  return [spans_grid = MemoryOrder(decoder).spans_grid](Warp& warp) { release_by_fence(warp, spans_grid); };
}

Action fence_proxies(Decoder& decoder) {
  if (decoder.take_prefixed("async").empty()) return no_effect(decoder);
  decoder.ignore({""});
  return [](Warp& warp) { warp.order.fence_proxy(warp.active, warp.now()); };
}

Action create_cache_policy(Decoder& decoder) {
  decoder.ignore({""});
  return lanewise([] { return 0; }, decoder.target(0));
}

}  // namespace

Opcodes memory_opcodes() {
  return {
      {"applypriority", no_effect},
      {"createpolicy", create_cache_policy},
      {"discard", no_effect},
      {"fence", fence_memory},
      {"fence.mbarrier_init", no_effect},
      {"fence.proxy", fence_proxies},
      {"ld", load_vector},
      {"ldu", load_vector},
      {"membar", fence_memory},
      {"mov.b128", move_b128},
      {"prefetch", no_effect},
      {"prefetchu", no_effect},
      {"st", store_vector},
  };
}

}  // namespace cubind::emulator
