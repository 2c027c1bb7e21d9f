// Working storage for a call that cannot afford the heap.
#pragma once

#include <array>
#include <memory_resource>
#include <vector>

namespace cubind::python {

/// A vector that holds its first `Count` items in place.
template <class Item, size_t Count = 16>
class StackVector {
 public:
  StackVector() { items_.reserve(Count); }  // NOLINT(cppcoreguidelines-pro-type-member-init)

  std::pmr::vector<Item>& operator*() { return items_; }
  std::pmr::vector<Item>* operator->() { return &items_; }

 private:
  alignas(Item) std::array<std::byte, sizeof(std::array<Item, Count>)> storage_;
  std::pmr::monotonic_buffer_resource arena_{storage_.data(), storage_.size(), std::pmr::new_delete_resource()};
  std::pmr::vector<Item> items_{&arena_};
};

}  // namespace cubind::python
