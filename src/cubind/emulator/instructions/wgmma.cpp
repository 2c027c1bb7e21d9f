// The asynchronous products of a warpgroup. One is computed when its four warps have all come to it. Its registers and
// its shared memory then count as in use until a wait.
#include "cubind/emulator/access.h"
#include "cubind/emulator/instructions/matrix.h"
#include "cubind/emulator/report.h"
#include "cubind/emulator/tensor_map.h"

namespace cubind::emulator {
namespace {

constexpr int kWarpRows = 16;

Agent product_agent(const Warp& warp) {
  return warp.cluster.helper(Cluster::Helper::kProducts,
                             warp.index - (warp.index - warp.block.first_warp) % kWarpgroupWarps);
}

struct SharedOperand {
  Row descriptor{};
  Type type;
  bool is_transposed = false;

  /// Calls give(index, term, value) for `count` indices along m or n.
  template <class Give>
  void read(Warp& warp, int first, int count, int terms, const Give& give) const {
    const uint64_t bits = warp[descriptor][0];
    const auto field = [&](int shift) { return (bits >> shift & 0x3FFF) * 16; };
    const uint64_t leading = field(16);
    const uint64_t stride = field(32);
    const uint64_t span = std::array{16, 128, 64, 32}[bits >> 62];
    const int per_piece = 16 / type.bytes();
    const Access access(warp, Space::kShared, kReads | kAsyncProxy, product_agent(warp), warp.products.started);
    for (int index = first; index < first + count; index += is_transposed ? per_piece : 1) {
      for (int term = 0; term < terms; term += is_transposed ? 1 : per_piece) {
        // A row of the layout runs along the terms, or if transposed across them. Rows come in groups of eight.
        const uint64_t row = is_transposed ? term : index;
        const uint64_t along = static_cast<uint64_t>(is_transposed ? index : term) * type.bytes();
        const bool swaps_strides = is_transposed && span == 16;
        const uint64_t offset = row % 8 * span + along % span + row / 8 * (swaps_strides ? leading : stride) +
                                along / span * (swaps_strides ? stride : leading);
        std::array<uint64_t, 2> piece{};
        access.load(0, shared_base(warp, 0) + swizzled(field(0) + offset, span, bits >> 49 & 7), piece.data(),
                    sizeof(piece));
        for (int at = 0; at < per_piece; ++at) {
          const double value = value_of(piece[at * type.bits / 64] >> at * type.bits % 64, type);
          give(index - first + (is_transposed ? at : 0), term + (is_transposed ? 0 : at), value);
        }
      }
    }
  }
};

class GroupProduct {
 public:
  explicit GroupProduct(Decoder& decoder) : shape_(decoder), saturates_(decoder.take("satfinite")) {
    const Type sum_type = decoder.type();
    left_.type = decoder.type();
    right_.type = decoder.type();
    decoder.require(shape_.m == 64 && left_.type.bits == right_.type.bits && left_.type.bits * shape_.k == 256 &&
                    left_.type.bits >= 8 && left_.type.count == 1 && right_.type.count == 1);
    sums_ = fragment_of(decoder, 0, {Fragment::Role::kSums, sum_type, kWarpRows, shape_.n}, true);
    if (decoder.term(1).kind == Term::Kind::kList) {
      left_registers_ = fragment_of(decoder, 1, {Fragment::Role::kLeft, left_.type, kWarpRows, shape_.k});
    } else {
      left_.descriptor = decoder.source(1);
    }
    right_.descriptor = decoder.source(2);
    adds_ = decoder.predicate(decoder.term(3));
    if (sum_type.is_float()) sign_ = (decoder.constant(4) < 0) != (decoder.constant(5) < 0) ? -1 : 1;
    if (left_.type.bits != 16) return;
    left_.is_transposed = !left_registers_ && decoder.constant(6) != 0;
    right_.is_transposed = decoder.constant(left_registers_ ? 6 : 7) != 0;
  }

  void operator()(Warp& warp) const {
    std::vector<Warp*>& arrived = warp.block.at_wgmma.at((warp.index - warp.block.first_warp) / kWarpgroupWarps);
    if (!arrived.empty() && arrived[0]->address_of(0) != warp.address) {
      fail(warp, 0, Fault::kMisuse, "comes to another wgmma than the rest of its warpgroup");
    }
    arrived.push_back(&warp);
    warp.block_lanes(kAllLanes);
    if (arrived.size() < kWarpgroupWarps) return;
    for (Warp* each : arrived) {
      each->address = warp.address;
      ++each->products.started;
    }
    // The warp that came first has had the least time to learn that the operand is ready.
    Matrix right(shape_.k, shape_.n);
    right_.read(*arrived[0], 0, shape_.n, shape_.k,
                [&](int n, int k, double value) { right.at(k, n) = sign_ * value; });
    for (Warp* each : std::exchange(arrived, {})) {
      multiply(*each, right);
      each->resume(kAllLanes);
    }
    // It counts as many instructions, so that an endless loop of them is stopped as soon as any other.
    warp.cluster.now += 16 * shape_.n;
  }

 private:
  void multiply(Warp& warp, const Matrix& right) const {
    Matrix left = left_registers_ ? left_registers_->read(warp) : Matrix(kWarpRows, shape_.k);
    if (!left_registers_) {
      const int first = (warp.index - warp.block.first_warp) % kWarpgroupWarps * kWarpRows;
      left_.read(warp, first, kWarpRows, shape_.k, [&](int m, int k, double value) { left.at(m, k) = value; });
    }
    Matrix sums = has_lane(warp.where(adds_), 0) ? sums_.read(warp) : Matrix(kWarpRows, shape_.n);
    add_product(sums, left, right);
    sums_.write(warp, sums, saturates_, left_.type.bits == 8 ? 13 : 23);

    Products& products = warp.products;
    products.claims.resize(warp.cluster.grid.program.rows);
    const auto claim = [&](const Fragment& fragment, bool is_sum) {
      for (const Row row : fragment.registers)
        products.claims[static_cast<size_t>(row)] = {products.started, warp.address, is_sum};
    };
    if (left_registers_) claim(*left_registers_, false);
    claim(sums_, true);
  }

  ProductShape shape_;
  bool saturates_;
  Fragment sums_{};
  std::optional<Fragment> left_registers_;
  SharedOperand left_;
  SharedOperand right_;
  Predicate adds_;
  double sign_ = 1;
};

Action start_group_product(Decoder& decoder) {
  decoder.instruction.is_wgmma = true;
  return for_whole_warp(decoder, GroupProduct(decoder));
}

Action fence_products(Decoder& decoder) {
  return for_whole_warp(decoder, [](Warp& /*warp*/) {});
}

Action commit_products(Decoder& decoder) {
  return for_whole_warp(decoder, [](Warp& warp) { warp.products.commits.push_back(warp.products.started); });
}

Action wait_for_products(Decoder& decoder) {
  return for_whole_warp(decoder, [pending = static_cast<size_t>(decoder.constant(0))](Warp& warp) {
    std::vector<Time>& commits = warp.products.commits;
    if (commits.size() <= pending) return;
    warp.products.finished = commits[commits.size() - pending - 1];
    commits.erase(commits.begin(), commits.end() - pending);
    warp.order.learn(kAllLanes, product_agent(warp), warp.products.finished + 1);
  });
}

}  // namespace

void check_claims(Warp& warp, const Instruction& instruction) {
  Products& products = warp.products;
  const auto claim_of = [&](Row row) -> Products::Claim& { return products.claims[static_cast<size_t>(row)]; };
  if (instruction.is_move) {
    // The compiler copies sums between PTX's registers, which are one and the same on the card.
    const Products::Claim copied = claim_of(instruction.reads[0]);
    claim_of(instruction.writes[0]) = copied.is_sum ? copied : Products::Claim{};
    return;
  }
  const auto check = [&](Row row, bool writes) {
    const Products::Claim& claim = claim_of(row);
    // Products may follow each other into the same sums.
    if (claim.product <= products.finished || (claim.is_sum ? writes && instruction.is_wgmma : !writes)) return;
    fail(warp, first_lane(warp.active), Fault::kWgmmaInFlight,
         concat(writes ? "writes " : "reads ", claim.is_sum ? "an accumulator" : "an operand", " in a register"),
         concat("\n  which a wgmma still uses", source_of(warp.cluster.grid.program, claim.address),
                "\n  Commit it, and wait with wgmma.wait_group first."));
  };
  for (const Row row : instruction.reads) check(row, false);
  for (const Row row : instruction.writes) check(row, true);
}

Opcodes wgmma_opcodes() {
  return {
      {"wgmma.commit_group", commit_products},
      {"wgmma.fence", fence_products},
      {"wgmma.mma_async.sync", start_group_product},
      {"wgmma.wait_group", wait_for_products},
  };
}

}  // namespace cubind::emulator
