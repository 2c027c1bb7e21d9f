// The instructions on mbarriers. The state that an arrival gives is the number of its phase.
#include "cubind/emulator/instructions/copy.h"
#include "cubind/emulator/report.h"

namespace cubind::emulator {
namespace {

Address mbarrier_address(Decoder& decoder, size_t operand) {
  static_cast<void>(MemoryOrder(decoder));
  decoder.take("b64");
  return decoder.address(operand, decoder.space());
}

/// Calls use(barrier, lanes) for each one that the active lanes name.
template <class Use>
void for_each_mbarrier(Warp& warp, const Address& address, const Use& use) {
  group_lanes(
      warp.active, [&](int lane) { return address.in(warp, lane); },
      [&](uint64_t at, Mask lanes) { use(Mbarrier::at(warp, first_lane(lanes), address.space, at), lanes); });
}

Action initialize_mbarrier(Decoder& decoder) {
  return [address = mbarrier_address(decoder, 0), count = decoder.source(1)](Warp& warp) {
    for (const int lane : Lanes(warp.active)) {
      Mbarrier::initialize(warp, lane, address.space, address.in(warp, lane), warp[count][lane]);
    }
  };
}

template <int kSign>
Action count_mbarrier_bytes(Decoder& decoder) {
  return [address = mbarrier_address(decoder, 0), bytes = decoder.source(1)](Warp& warp) {
    for_each_mbarrier(warp, address, [&](Mbarrier& barrier, Mask lanes) {
      for (const int lane : Lanes(lanes))
        barrier.add_bytes(warp.cluster, kSign * int64_t{static_cast<uint32_t>(warp[bytes][lane])});
    });
  };
}

template <bool kDropsOut>
Action arrive_at_mbarrier(Decoder& decoder) {
  const bool expects_bytes = decoder.take("expect_tx");
  decoder.take("noComplete");
  return [=, state = decoder.target(0), address = mbarrier_address(decoder, 1),
          number = decoder.source_or(2, 1)](Warp& warp) {
    for_each_mbarrier(warp, address, [&](Mbarrier& barrier, Mask lanes) {
      warp.order.release(lanes, barrier.released, warp.now());
      for (const int lane : Lanes(lanes)) {
        const auto given = static_cast<uint32_t>(warp[number][lane]);
        if (expects_bytes) barrier.add_bytes(warp.cluster, given);
        warp[state][lane] = barrier.phase();
        if (!barrier.arrive(warp.cluster, expects_bytes ? 1 : given, kDropsOut)) {
          fail(warp, lane, Fault::kMisuse, "arrives once too often at an mbarrier: " + barrier.describe());
        }
      }
    });
  };
}

/// A test that would fail waits until the phase ends, or until nothing else can run.
Action test_mbarrier(Decoder& decoder) {
  const uint64_t compared = decoder.take("parity") ? 1 : UINT32_MAX;
  return
      [=, target = decoder.target(0), address = mbarrier_address(decoder, 1), state = decoder.source(2)](Warp& warp) {
        for_each_mbarrier(warp, address, [&](Mbarrier& barrier, Mask lanes) {
          Mask passed = 0;
          for (const int lane : Lanes(lanes))
            passed |= ((warp[state][lane] ^ barrier.phase()) & compared) != 0 ? only_lane(lane) : 0;
          const Mask waiting = lanes & ~passed & ~warp.timed_out;
          warp.timed_out &= ~lanes;
          warp.order.acquire(passed, barrier.completed);
          for (const int lane : Lanes(lanes & ~waiting)) warp[target][lane] = has_lane(passed, lane);
          if (waiting == 0) return;
          warp.block_lanes(waiting);
          warp.at_mbarrier |= waiting;
          warp.awaited_mbarrier = to_generic(address.space, address.in(warp, first_lane(waiting)));
          if (std::ranges::find(barrier.waiters, &warp) == barrier.waiters.end()) barrier.waiters.push_back(&warp);
        });
      };
}

/// Arrives once the lanes' earlier cp.async have landed.
Action arrive_after_copies(Decoder& decoder) {
  const bool is_expected = decoder.take("noinc");
  return [=, address = mbarrier_address(decoder, 0)](Warp& warp) {
    for_each_mbarrier(warp, address, [&](Mbarrier& barrier, Mask lanes) {
      for (int count = is_expected ? 0 : std::popcount(lanes); count > 0; --count) barrier.expect_arrival();
      warp.cluster.start([&warp, &barrier, lanes, now = warp.now(), instruction = warp.address] {
        land_copies(warp.copies, lanes, now);
        barrier.released.sum().done.raise(warp.cluster.helper(Cluster::Helper::kCopies, warp.index), now);
        for (const int lane : Lanes(lanes)) {
          if (barrier.arrive(warp.cluster, 1)) continue;
          fail_earlier(warp, lane, instruction, Fault::kMisuse, "arrives once too often at an mbarrier");
        }
      });
    });
  };
}

}  // namespace

Opcodes mbarrier_opcodes() {
  return {
      {"cp.async.mbarrier.arrive", arrive_after_copies},
      {"mbarrier.arrive", arrive_at_mbarrier<false>},
      {"mbarrier.arrive_drop", arrive_at_mbarrier<true>},
      {"mbarrier.complete_tx", count_mbarrier_bytes<-1>},
      {"mbarrier.expect_tx", count_mbarrier_bytes<1>},
      {"mbarrier.init", initialize_mbarrier},
      {"mbarrier.inval", no_effect},
      {"mbarrier.test_wait", test_mbarrier},
      {"mbarrier.try_wait", test_mbarrier},
  };
}

}  // namespace cubind::emulator
