#include "cubind/tools/guarded_memory.h"

#include <algorithm>

#include "cubind/base/error.h"

namespace cubind {
namespace {

constexpr int64_t kAlignmentBytes = 256;
constexpr int64_t kFillBlockBytes = int64_t{16} << 20;

}  // namespace

GuardedMemory::GuardedMemory(std::optional<int> device, int64_t bytes, int64_t guard_bytes)
    : device_(device), bytes_(bytes), guard_bytes_(guard_bytes) {
  if (bytes < 0 || guard_bytes < 0 || guard_bytes % kAlignmentBytes != 0) {
    throw InvalidArgument("cannot put guards of ", guard_bytes, " bytes around ", bytes, " bytes");
  }
  const size_t total = bytes + 2 * guard_bytes;
  void* start = nullptr;
  if (device) {
    start = on_device_.emplace(*device, static_cast<int64_t>(total)).data();
  } else {
    on_host_.resize(total + kAlignmentBytes);
    start = on_host_.data();
    size_t space = on_host_.size();
    std::align(kAlignmentBytes, total, start, space);
  }
  data_ = static_cast<uint8_t*>(start) + guard_bytes;
}

void GuardedMemory::set_guards(uint8_t value) {
  guard_value_ = value;
  for (const int64_t offset : {-guard_bytes_, bytes_}) fill(offset, guard_bytes_, value);
}

void GuardedMemory::write(std::span<const uint8_t> from) {
  require_size(from.size());
  put(0, from);
}

void GuardedMemory::read(std::span<uint8_t> to) const {
  require_size(to.size());
  get(0, to);
}

std::vector<GuardDamage> GuardedMemory::damage() const {
  std::vector<GuardDamage> found;
  std::vector<uint8_t> guard(guard_bytes_);
  for (const int64_t offset : {-guard_bytes_, bytes_}) {
    get(offset, guard);
    GuardDamage damage;
    for (int64_t at = 0; at < guard_bytes_; ++at) {
      if (guard[at] == guard_value_) continue;
      if (damage.count++ == 0) damage.first = offset + at;
      damage.last = offset + at;
    }
    if (damage.count > 0) found.push_back(damage);
  }
  return found;
}

void GuardedMemory::fill(int64_t offset, int64_t bytes, uint8_t value) {
  const std::vector<uint8_t> block(std::min(bytes, kFillBlockBytes), value);
  for (int64_t done = 0; done < bytes; done += kFillBlockBytes) {
    put(offset + done, std::span(block).first(std::min(bytes - done, kFillBlockBytes)));
  }
}

void GuardedMemory::put(int64_t offset, std::span<const uint8_t> from) {
  if (device_) {
    copy_to_device(*device_, data_ + offset, from.data(), std::ssize(from));
  } else {
    std::ranges::copy(from, data_ + offset);
  }
}

void GuardedMemory::get(int64_t offset, std::span<uint8_t> to) const {
  if (device_) {
    copy_to_host(*device_, to.data(), data_ + offset, std::ssize(to));
  } else {
    std::copy_n(data_ + offset, to.size(), to.begin());
  }
}

void GuardedMemory::require_size(size_t bytes) const {
  if (static_cast<int64_t>(bytes) != bytes_) throw InvalidArgument("the buffer has ", bytes_, " bytes, not ", bytes);
}

}  // namespace cubind
