#include "cubind/emulator/ordering.h"

#include <algorithm>

namespace cubind::emulator {

void Clock::raise(Agent agent, Time end) {
  if (agent >= std::ssize(ends_)) ends_.resize(agent + 1);
  ends_[agent] = std::max(ends_[agent], end);
}

void Clock::join(const Clock& other) {
  if (other.ends_.size() > ends_.size()) ends_.resize(other.ends_.size());
  std::transform(other.ends_.begin(), other.ends_.end(), ends_.begin(), ends_.begin(),
                 [](Time theirs, Time ours) { return std::max(theirs, ours); });
}

void Knowledge::join(const Knowledge& other) {
  done.join(other.done);
  fenced.join(other.fenced);
  has_acquired |= other.has_acquired;
}

void Gathering::add(const std::shared_ptr<Knowledge>& knowledge) {
  if (knowledge == latest_) return;
  latest_ = knowledge;
  sum_.join(*knowledge);
}

WarpOrder::WarpOrder(Agent first_thread, bool is_enabled)
    : first_thread_(first_thread), is_enabled_(is_enabled), views_{{kAllLanes, std::make_shared<Knowledge>()}} {}

const Knowledge& WarpOrder::of(int lane) const {
  return *std::ranges::find_if(views_, [&](const View& view) { return has_lane(view.lanes, lane); })->knowledge;
}

template <class Change>
void WarpOrder::edit(Mask lanes, const Change& change) {
  if (!is_enabled_) return;
  for (size_t index = 0, count = views_.size(); index < count; ++index) {
    const Mask chosen = views_[index].lanes & lanes;
    if (chosen == 0) continue;
    if (chosen != views_[index].lanes) views_.push_back({views_[index].lanes & ~lanes, views_[index].knowledge});
    View& view = views_[index];
    view.lanes = chosen;
    if (view.knowledge.use_count() > 1) view.knowledge = std::make_shared<Knowledge>(*view.knowledge);
    change(*view.knowledge);
  }
}

void WarpOrder::add_own_accesses(Mask lanes, Clock& clock, Time now) const {
  for (int lane = kWarpLanes - 1; lane >= 0; --lane)
    clock.raise(first_thread_ + lane, has_lane(lanes, lane) ? now : met_);
}

void WarpOrder::release(Mask lanes, Gathering& to, Time now) {
  if (!is_enabled_) return;
  for (const View& view : views_) {
    if ((view.lanes & lanes) != 0) to.add(view.knowledge);
  }
  add_own_accesses(lanes, to.sum().done, now);
}

void WarpOrder::acquire(Mask lanes, const Knowledge& from) {
  edit(lanes, [&](Knowledge& known) { known.join(from); });
}

void WarpOrder::adopt(Mask lanes, const std::shared_ptr<Knowledge>& from) {
  for (View& view : views_) view.lanes &= ~lanes;
  std::erase_if(views_, [](const View& view) { return view.lanes == 0; });
  views_.push_back({lanes, from});
}

void WarpOrder::learn(Mask lanes, Agent agent, Time end) {
  edit(lanes, [&](Knowledge& known) { known.done.raise(agent, end); });
}

void WarpOrder::hear_from_grid(Mask lanes) {
  for (const View& view : views_) lanes &= view.knowledge->has_acquired ? ~view.lanes : kAllLanes;
  edit(lanes, [](Knowledge& known) { known.has_acquired = true; });
}

void WarpOrder::fence_proxy(Mask lanes, Time now) {
  edit(lanes, [&](Knowledge& known) {
    known.fenced.join(known.done);
    add_own_accesses(lanes, known.fenced, now);
  });
}

void WarpOrder::meet(Mask lanes, Mask alive, Time end) {
  if (!is_enabled_) return;
  const bool is_whole = lanes == alive;
  if (is_whole) met_ = end;
  if (is_whole && views_.size() == 1) return;
  Gathering all;
  release(lanes, all, end);
  adopt(is_whole ? kAllLanes : lanes, std::make_shared<Knowledge>(std::move(all.sum())));
}

}  // namespace cubind::emulator
