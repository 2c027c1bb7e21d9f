// Instructions by which the lanes of a warp exchange values. Those of one mask may meet from different branches.
#include "cubind/emulator/decoder.h"
#include "cubind/emulator/report.h"

namespace cubind::emulator {

/// What the lanes that have met bring.
struct Offers {
  PerLane<uint64_t> values{};
  PerLane<Mask> members{};  ///< Without the lanes that have exited.
};

struct Collective {
  Row mask;
  Predicate value;
  std::function<void(Warp&, Mask lanes, const Offers&)> finish;
};

namespace {

void meet_for(Warp& warp, const Collective& own) {
  Offers offers;
  const auto offer = [&](Mask lanes, const Collective& collective) {
    for (const int lane : Lanes(lanes)) {
      offers.values[lane] = warp[collective.value.row][lane] ^ (collective.value.is_negated ? 1 : 0);
      offers.members[lane] = warp[collective.mask][lane] & warp.alive;
    }
  };
  offer(warp.active, own);
  Mask arrived = warp.active;
  for (const auto& [lanes, other] : warp.at_collectives) {
    if (other->finish.target_type() != own.finish.target_type()) continue;
    offer(lanes, *other);
    arrived |= lanes;
  }
  Mask met = 0;
  for (const int lane : Lanes(arrived)) {
    if (!has_lane(offers.members[lane], lane)) fail(warp, lane, Fault::kMisuse, "is not in its own mask of lanes");
    met |= (offers.members[lane] & ~arrived) == 0 ? only_lane(lane) : 0;
  }
  // PTX does not promise that a shuffle orders memory, but the hardware does it, and cooperative groups rely on it.
  if (offers.members[first_lane(arrived)] == warp.alive && met == warp.alive) warp.order.meet(met, met, warp.now());
  own.finish(warp, warp.active & met, offers);
  for (auto& [lanes, other] : warp.at_collectives) {
    other->finish(warp, lanes & met, offers);
    warp.resume(lanes & met);
    lanes &= ~met;
  }
  std::erase_if(warp.at_collectives, [](const auto& waiting) { return waiting.first == 0; });
  if (const Mask early = warp.active & ~met; early != 0) {
    warp.block_lanes(early);
    warp.at_collectives.emplace_back(early, &own);
  }
}

/// The mask is the last operand. Calls give(warp, lane, offers) for each lane once its members are all there.
template <class Give>
Action collective(Decoder& decoder, std::optional<Predicate> value, Give give) {
  const Row mask = decoder.source(decoder.count() - 1);
  const auto finish = [=](Warp& warp, Mask lanes, const Offers& offers) {
    for (const int lane : Lanes(lanes)) give(warp, lane, offers);
  };
  return [own = Collective{mask, value.value_or(Predicate{mask}), finish}](Warp& warp) { meet_for(warp, own); };
}

Action shuffle_lanes(Decoder& decoder) {
  const int mode = decoder.take_one({"up", "down", "bfly", "idx"});
  decoder.require(mode >= 0 && decoder.count() == 5);
  const auto give = [=, targets = decoder.target_pair(0), which = decoder.source(2), bounds = decoder.source(3)](
                        Warp& warp, int lane, const Offers& offers) {
    const auto step = static_cast<int>(warp[which][lane] % kWarpLanes);
    const auto segment = static_cast<int>(warp[bounds][lane] >> 8 & 31);
    const int limit = (lane & segment) | (static_cast<int>(warp[bounds][lane] & 31) & ~segment);
    const int from = std::array{lane - step, lane + step, lane ^ step, (lane & segment) | (step & ~segment)}[mode];
    const bool is_within = mode == 0 ? from >= limit : from <= limit;
    warp[targets.second][lane] = is_within;
    warp[targets.first][lane] = offers.values[is_within ? from : lane];
  };
  return collective(decoder, Predicate{decoder.source(1, decoder.type())}, give);
}

template <class Test>
Mask members_where(const Offers& offers, int lane, const Test& test) {
  Mask found = 0;
  for (const int other : Lanes(offers.members[lane])) found |= test(offers.values[other]) ? only_lane(other) : 0;
  return found;
}

Action vote_lanes(Decoder& decoder) {
  const int mode = decoder.take_one({"all", "any", "uni", "ballot"});
  decoder.type();
  decoder.require(mode >= 0);
  const auto give = [=, target = decoder.target(0)](Warp& warp, int lane, const Offers& offers) {
    const Mask ayes = members_where(offers, lane, [](uint64_t value) { return (value & 1) != 0; });
    const bool all = ayes == offers.members[lane];
    warp[target][lane] = mode == 3 ? ayes : std::array{all, ayes != 0, all || ayes == 0}[mode];
  };
  return collective(decoder, decoder.predicate(decoder.term(1)), give);
}

template <bool kAll>
Action match_lanes(Decoder& decoder) {
  const Type type = decoder.type();
  const auto give = [=, targets = decoder.target_pair(0)](Warp& warp, int lane, const Offers& offers) {
    const Mask same =
        members_where(offers, lane, [&](uint64_t value) { return type.extend(value ^ offers.values[lane]) == 0; });
    warp[targets.second][lane] = same == offers.members[lane];
    warp[targets.first][lane] = kAll && same != offers.members[lane] ? 0 : same;
  };
  return collective(decoder, Predicate{decoder.source(1)}, give);
}

Action reduce_lanes(Decoder& decoder) {
  const int operation = decoder.take_one({"add", "min", "max", "and", "or", "xor"});
  const Type type = decoder.type();
  decoder.require(operation >= 0 && !type.is_float());
  const auto give = [=, target = decoder.target(0)](Warp& warp, int lane, const Offers& offers) {
    uint64_t a = offers.values[lane];
    for (const int other : Lanes(offers.members[lane] & ~only_lane(lane))) {
      const uint64_t b = offers.values[other];
      a = std::array{a + b, type.less(a, b) ? a : b, type.less(a, b) ? b : a, a & b, a | b, a ^ b}[operation];
    }
    warp[target][lane] = a;
  };
  return collective(decoder, Predicate{decoder.source(1)}, give);
}

Action elect_lane(Decoder& decoder) {
  return collective(decoder, {}, [targets = decoder.target_pair(0)](Warp& warp, int lane, const Offers& offers) {
    warp[targets.first][lane] = first_lane(offers.members[lane]);
    warp[targets.second][lane] = lane == first_lane(offers.members[lane]);
  });
}

Action synchronize_lanes(Decoder& decoder) {
  return collective(decoder, {}, [](Warp& warp, int lane, const Offers& offers) {
    if (lane == first_lane(offers.members[lane])) warp.order.meet(offers.members[lane], warp.alive, warp.now());
  });
}

Action read_active_lanes(Decoder& decoder) {
  decoder.type();
  return [target = decoder.target(0)](Warp& warp) {
    for (const int lane : Lanes(warp.active)) warp[target][lane] = warp.active;
  };
}

}  // namespace

Opcodes lane_opcodes() {
  return {
      {"activemask", read_active_lanes},
      {"bar.warp.sync", synchronize_lanes},
      {"elect.sync", elect_lane},
      {"match.all.sync", match_lanes<true>},
      {"match.any.sync", match_lanes<false>},
      {"redux.sync", reduce_lanes},
      {"shfl.sync", shuffle_lanes},
      {"vote.sync", vote_lanes},
  };
}

}  // namespace cubind::emulator
