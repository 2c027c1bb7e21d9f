// The barriers of a block and of a cluster.
#include "cubind/emulator/decoder.h"
#include "cubind/emulator/report.h"

namespace cubind::emulator {
namespace {

NamedBarrier::Finish give_votes(Decoder& decoder) {
  const int mode = decoder.take_one({"popc", "and", "or"});
  decoder.type();
  decoder.require(mode >= 0);
  return [=, target = decoder.target(0)](Warp& warp, Mask lanes, int ayes, int noes) {
    for (const int lane : Lanes(lanes)) warp[target][lane] = mode == 0 ? ayes : (mode == 1 ? noes == 0 : ayes != 0);
  };
}

Action use_named_barrier(Decoder& decoder) {
  decoder.ignore({"cta", "aligned"});
  const int kind = decoder.take_one({"sync", "arrive", "red"});
  decoder.require(kind >= 0);
  const bool votes = kind == 2;
  const NamedBarrier::Finish finish = votes ? give_votes(decoder) : nullptr;
  const Row number_row = decoder.source(votes ? 1 : 0);
  const Row threads_row = decoder.source_or(votes ? (decoder.count() == 4 ? 2 : 4) : 1, 0);
  const Predicate vote = votes ? decoder.predicate(decoder.term(decoder.count() - 1)) : Predicate{number_row};
  return [=](Warp& warp) {
    const auto number_of = [&](int lane) { return static_cast<uint32_t>(warp[number_row][lane]); };
    group_lanes(warp.active, number_of, [&](uint32_t number, Mask lanes) {
      const auto threads = static_cast<uint32_t>(warp[threads_row][first_lane(lanes)]);
      if (number >= kNamedBarriers || threads % kWarpLanes != 0 || threads > 1024) {
        fail(warp, first_lane(lanes), Fault::kMisuse,
             concat("names barrier ", number, " of ", threads, " threads; there are ", kNamedBarriers,
                    ", which count whole warps"));
      }
      warp.block.barriers[number].arrive(warp, lanes, static_cast<int>(threads), kind != 1,
                                         votes ? warp.where(vote) : 0, votes ? &finish : nullptr);
    });
  };
}

template <void (ClusterBarrier::*kMethod)(Warp&)>
Action use_cluster_barrier(Decoder& decoder) {
  decoder.ignore({"aligned", "relaxed", "release", "acquire"});
  return [](Warp& warp) { (warp.cluster.barrier.*kMethod)(warp); };
}

}  // namespace

Opcodes barrier_opcodes() {
  return {
      {"bar", use_named_barrier},
      {"barrier", use_named_barrier},
      {"barrier.cluster.arrive", use_cluster_barrier<&ClusterBarrier::arrive>},
      {"barrier.cluster.wait", use_cluster_barrier<&ClusterBarrier::wait>},
  };
}

}  // namespace cubind::emulator
