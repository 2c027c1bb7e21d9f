// What the asynchronous copies share.
#pragma once

#include "cubind/emulator/instructions/memory.h"

namespace cubind::emulator {

inline constexpr int kPieceBytes = 16;

/// Up to 16 bytes of a copy. Of them, `source_bytes` come from the source, and the rest are filled.
struct Piece {
  uint64_t to = 0;
  uint64_t from = 0;
  int bytes = kPieceBytes;
  int source_bytes = kPieceBytes;
};

/// The modifiers of cp.async.bulk and its kin, and the operands that follow the two addresses and the size.
class BulkCopy {
 public:
  BulkCopy(Decoder& decoder, bool reduces, size_t next_operand);

  /// Starts one lane's copy. `filler` repeats every eight bytes.
  void start(Warp& warp, int lane, std::span<const Piece> pieces, Type type, uint64_t filler = 0) const;

  Space to;
  Space from;

 private:
  std::optional<Reduction> reduction_;
  std::optional<Address> mbarrier_;
  std::optional<Row> blocks_;  ///< A mask of the ranks that a multicast reaches.
};

/// Lands the copies that these lanes started before `end`.
void land_copies(CopyQueue& queue, Mask lanes, Time end);

}  // namespace cubind::emulator
