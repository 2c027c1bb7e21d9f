// cp.async, bulk copies without a tensor map, and asynchronous stores.
#include "cubind/emulator/instructions/copy.h"

#include <cstring>
#include <ranges>

#include "cubind/emulator/report.h"

namespace cubind::emulator {
namespace {

using Helper = Cluster::Helper;

/// A loop that never ends and never waits would otherwise fill the host's memory.
void enqueue(Warp& warp, std::vector<CopyQueue::Entry>& entries, Mask lanes, std::shared_ptr<Transfer> transfer) {
  constexpr size_t kMaxEntries = 1 << 17;
  if (entries.size() == kMaxEntries) {
    fail(warp, first_lane(lanes), Fault::kNeverEnds,
         concat("is in a warp that has not waited for ", kMaxEntries, " copies or groups of copies"));
  }
  entries.push_back({lanes, warp.now(), std::move(transfer)});
}

/// Pieces that have been checked, and wait to land.
class Moves {
 public:
  void add(Warp& warp, int lane, const Piece& piece, int alignment, const Access& writes, const Access* reads) {
    const bool has_source = reads != nullptr && piece.source_bytes > 0;
    const Place from = has_source ? reads->claim(lane, piece.from, piece.source_bytes, alignment) : Place{};
    const Place to = writes.claim(lane, piece.to, piece.bytes, alignment);
    // A stack may move on the host before the copy lands.
    if (window_of(to.address) == kLocalWindow || window_of(from.address) == kLocalWindow) {
      fail(warp, lane, Fault::kMisuse, "names local memory in an asynchronous operation");
    }
    moves_.push_back({to, from, piece.bytes, has_source ? piece.source_bytes : 0});
  }

  void land(const VectorBytes& filler = {}, const std::optional<Reduction>& reduction = {}, Type type = {}) const {
    for (const Move& move : moves_) {
      VectorBytes bytes = filler;
      if (const auto lock = move.from.locked(); move.source_bytes > 0)
        std::memcpy(bytes.data(), move.from.data, move.source_bytes);
      const auto lock = move.to.locked();
      if (reduction) {
        reduction->apply(type, false, move.to.data, bytes.data(), move.bytes);
      } else {
        std::memcpy(move.to.data, bytes.data(), move.bytes);
      }
    }
  }

 private:
  struct Move {
    Place to;
    Place from;
    int bytes;
    int source_bytes;
  };
  std::vector<Move> moves_;
};

/// Starts an operation whose bytes an mbarrier counts.
void start_counted(Warp& warp, int lane, Mbarrier& barrier, int64_t bytes, std::function<void()> effect) {
  warp.cluster.start(
      [&warp, &barrier, lane, bytes, effect = std::move(effect), epoch = barrier.epoch, instruction = warp.address] {
        if (barrier.epoch != epoch) {
          fail_earlier(
              warp, lane, instruction, Fault::kRace,
              "started a copy whose mbarrier ended its phase before the copy landed; it must expect all the bytes");
        }
        effect();
        barrier.add_bytes(warp.cluster, -bytes);
      });
}

Action copy_async(Decoder& decoder) {
  static_cast<void>(MemoryOrder(decoder));
  const Address to = decoder.address(0, decoder.space());
  const Address from = decoder.address(1, decoder.space());
  const auto bytes = static_cast<int>(decoder.constant(2));
  decoder.require(bytes == 4 || bytes == 8 || bytes == 16);
  // The fourth operand is the source's size, a predicate that makes it 0, or a cache policy.
  const Variable* fourth = decoder.count() > 3 ? decoder.variable(decoder.term(3)) : nullptr;
  const bool is_predicate = fourth != nullptr && fourth->type.kind == Type::Kind::kPredicate;
  const bool is_policy = fourth != nullptr && fourth->type.bits == 64;
  const Predicate size =
      is_predicate ? decoder.predicate(decoder.term(3)) : Predicate{decoder.source_or(is_policy ? 4 : 3, bytes)};
  return [=](Warp& warp) {
    const Agent agent = warp.cluster.helper(Helper::kCopies, warp.index);
    const Access writes(warp, to.space, kWrites, agent, warp.now());
    const Access reads(warp, from.space, kReads, agent, warp.now());
    const Mask skipping = is_predicate ? warp.where(size) : 0;
    Moves moves;
    for (const int lane : Lanes(warp.active)) {
      const uint32_t given = is_predicate ? (has_lane(skipping, lane) ? 0 : bytes) : warp[size.row][lane];
      if (std::cmp_greater(given, bytes))
        fail(warp, lane, Fault::kMisuse, concat("copies ", given, " bytes into ", bytes));
      moves.add(warp, lane, {to.in(warp, lane), from.in(warp, lane), bytes, static_cast<int>(given)}, bytes, writes,
                &reads);
    }
    enqueue(warp, warp.copies.copies, warp.active, warp.cluster.start([moves = std::move(moves)] { moves.land(); }));
  };
}

Action copy_bytes(Decoder& decoder, bool reduces) {
  const BulkCopy copy(decoder, reduces, 3);
  const Type type = reduces ? decoder.type() : kB32;
  return [=, to = decoder.address(0, copy.to), from = decoder.address(1, copy.from),
          size = decoder.source(2)](Warp& warp) {
    for (const int lane : Lanes(warp.active)) {
      const auto bytes = static_cast<uint32_t>(warp[size][lane]);
      if (bytes % kPieceBytes != 0 || bytes > 1 << 20) {
        fail(warp, lane, Fault::kMisuse,
             concat("copies ", bytes, " bytes; it must be a multiple of 16 that fits shared memory"));
      }
      std::vector<Piece> pieces;
      for (uint32_t at = 0; at < bytes; at += kPieceBytes)
        pieces.push_back({to.in(warp, lane) + at, from.in(warp, lane) + at});
      copy.start(warp, lane, pieces, type);
    }
  };
}

template <bool kReduces>
Action store_async(Decoder& decoder) {
  static_cast<void>(MemoryOrder(decoder));
  decoder.require(decoder.take("mbarrier::complete_tx::bytes"));
  const auto reduction = kReduces ? std::optional(Reduction(decoder)) : std::nullopt;
  const Space space = decoder.space();
  const VectorRows values = vector_source(decoder, 1, decoder.type(), decoder.vector());
  return [=, to = decoder.address(0, space), done = decoder.address(2, space)](Warp& warp) {
    for (const int lane : Lanes(warp.active)) {
      Mbarrier& barrier = Mbarrier::at(warp, lane, done.space, done.in(warp, lane));
      const Access writes(warp, to.space, kReduces ? kReads | kWrites | kStrong : kWrites, barrier.agent,
                          barrier.epoch);
      Moves moves;
      moves.add(warp, lane, {.to = to.in(warp, lane), .bytes = values.bytes()}, values.bytes(), writes, nullptr);
      start_counted(warp, lane, barrier, values.bytes(),
                    [=, type = values.type, bytes = values.read(warp, lane)] { moves.land(bytes, reduction, type); });
    }
  };
}

template <CopyQueue Warp::* kQueue>
Action commit_copies(Decoder& /*decoder*/) {
  return [](Warp& warp) { enqueue(warp, (warp.*kQueue).commits, warp.active, nullptr); };
}

void forget_before(std::vector<CopyQueue::Entry>& entries, Mask lanes, Time end) {
  for (CopyQueue::Entry& entry : entries) entry.lanes &= entry.time < end ? ~lanes : kAllLanes;
  std::erase_if(entries, [](const CopyQueue::Entry& entry) { return entry.lanes == 0; });
}

/// Waits for all but the latest `pending` groups of each lane, and lets it know that the helpers are done with them.
Action wait_for_groups(CopyQueue Warp::* member, int64_t pending, const std::vector<Helper>& helpers) {
  return [=](Warp& warp) {
    CopyQueue& queue = warp.*member;
    const auto end_of = [&](int lane) {
      int64_t left = pending;
      for (const CopyQueue::Entry& commit : std::views::reverse(queue.commits)) {
        if (has_lane(commit.lanes, lane) && left-- == 0) return commit.time;
      }
      return Time{0};
    };
    group_lanes(warp.active, end_of, [&](Time end, Mask lanes) {
      if (end == 0) return;
      land_copies(queue, lanes, end);
      forget_before(queue.commits, lanes, end);
      for (const Helper helper : helpers) warp.order.learn(lanes, warp.cluster.helper(helper, warp.index), end);
    });
  };
}

Action wait_for_copies(Decoder& decoder) {
  return wait_for_groups(&Warp::copies, decoder.constant(0), {Helper::kCopies});
}

Action wait_for_all_copies(Decoder& decoder) {
  return [commit = commit_copies<&Warp::copies>(decoder),
          wait = wait_for_groups(&Warp::copies, 0, {Helper::kCopies})](Warp& warp) {
    commit(warp);
    wait(warp);
  };
}

Action wait_for_bulk_stores(Decoder& decoder) {
  std::vector helpers = {Helper::kBulkReads};
  if (!decoder.take("read")) helpers.push_back(Helper::kBulkWrites);
  return wait_for_groups(&Warp::bulk_stores, decoder.constant(0), helpers);
}

}  // namespace

void land_copies(CopyQueue& queue, Mask lanes, Time end) {
  for (const CopyQueue::Entry& copy : queue.copies) {
    if (copy.time < end && (copy.lanes & lanes) != 0) copy.transfer->land();
  }
  forget_before(queue.copies, lanes, end);
}

BulkCopy::BulkCopy(Decoder& decoder, bool reduces, size_t next_operand) : to(decoder.space()), from(decoder.space()) {
  static_cast<void>(MemoryOrder(decoder));
  if (reduces) reduction_.emplace(decoder);
  if (decoder.take("mbarrier::complete_tx::bytes")) {
    mbarrier_ = decoder.address(next_operand, Space::kShared);
    if (decoder.take("multicast::cluster")) blocks_ = decoder.source(next_operand + 1);
  } else {
    decoder.require(decoder.take("bulk_group"));
  }
}

void BulkCopy::start(Warp& warp, int lane, std::span<const Piece> pieces, Type type, uint64_t filler) const {
  const int use = kAsyncProxy | (reduction_ ? kReads | kWrites | kStrong : kWrites);
  const auto effect_of = [&](const Access& writes, const Access& reads, uint64_t shift) {
    Moves moves;
    for (Piece piece : pieces) {
      piece.to += shift;
      moves.add(warp, lane, piece, kPieceBytes, writes, &reads);
    }
    return [moves = std::move(moves), reduction = reduction_, type, filler] {
      moves.land(std::bit_cast<VectorBytes>(std::array{filler, filler, filler, filler}), reduction, type);
    };
  };
  Cluster& cluster = warp.cluster;
  if (!mbarrier_) {
    const Access writes(warp, to, use, cluster.helper(Helper::kBulkWrites, warp.index), warp.now());
    const Access reads(warp, from, kReads | kAsyncProxy, cluster.helper(Helper::kBulkReads, warp.index), warp.now());
    enqueue(warp, warp.bulk_stores.copies, only_lane(lane), cluster.start(effect_of(writes, reads, 0)));
    return;
  }
  const uint64_t done = mbarrier_->in(warp, lane);
  const int named_rank = static_cast<int>(static_cast<uint32_t>(done) >> kRankShift) % kWarpLanes;
  for (const int rank : Lanes(blocks_ ? static_cast<uint16_t>(warp[*blocks_][lane]) : only_lane(named_rank))) {
    const uint64_t shift = static_cast<uint64_t>(rank - named_rank) << kRankShift;
    Mbarrier& barrier = Mbarrier::at(warp, lane, Space::kShared, done + shift);
    const Access writes(warp, to, use, barrier.agent, barrier.epoch);
    const Access reads(warp, from, kReads | kAsyncProxy, barrier.agent, barrier.epoch);
    start_counted(warp, lane, barrier, std::ssize(pieces) * kPieceBytes, effect_of(writes, reads, shift));
  }
}

Opcodes copy_opcodes() {
  return {
      {"cp.async", copy_async},
      {"cp.async.bulk", [](Decoder& decoder) { return copy_bytes(decoder, false); }},
      {"cp.async.bulk.commit_group", commit_copies<&Warp::bulk_stores>},
      {"cp.async.bulk.prefetch", no_effect},
      {"cp.async.bulk.wait_group", wait_for_bulk_stores},
      {"cp.async.commit_group", commit_copies<&Warp::copies>},
      {"cp.async.wait_all", wait_for_all_copies},
      {"cp.async.wait_group", wait_for_copies},
      {"cp.reduce.async.bulk", [](Decoder& decoder) { return copy_bytes(decoder, true); }},
      {"red.async", store_async<true>},
      {"st.async", store_async<false>},
  };
}

}  // namespace cubind::emulator
