// Sets of a warp's lanes.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <utility>

namespace cubind::emulator {

inline constexpr int kWarpLanes = 32;

using Mask = uint32_t;
inline constexpr Mask kAllLanes = ~Mask{0};

template <class Value>
using PerLane = std::array<Value, kWarpLanes>;

constexpr Mask only_lane(int lane) { return Mask{1} << lane; }
constexpr bool has_lane(Mask lanes, int lane) { return (lanes >> lane & 1) != 0; }
constexpr int first_lane(Mask lanes) { return std::countr_zero(lanes); }

/// The range of a mask's lanes, lowest first.
class Lanes {
 public:
  explicit Lanes(Mask lanes) : rest_(lanes) {}

  [[nodiscard]] Lanes begin() const { return *this; }
  [[nodiscard]] static Lanes end() { return Lanes(0); }
  int operator*() const { return first_lane(rest_); }
  void operator++() { rest_ &= rest_ - 1; }
  bool operator==(const Lanes&) const = default;

 private:
  Mask rest_;
};

/// Calls use(value, lanes) for each value of key(lane), with the lanes that have it.
template <class Key, class Use>
void group_lanes(Mask lanes, const Key& key, const Use& use) {
  while (lanes != 0) {
    const auto value = key(first_lane(lanes));
    Mask same = 0;
    for (const int lane : Lanes(lanes)) same |= key(lane) == value ? only_lane(lane) : 0;
    lanes &= ~same;
    use(value, same);
  }
}

}  // namespace cubind::emulator
