// Working storage for a call that must not allocate.
#pragma once

namespace cubind::python {

/// Borrows a thread's spare container, with its capacity. A use that is nested in another gets a new one.
template <class Container>
class Spare {
 public:
  Spare() : home_(&spare()) { items_.swap(*home_); }
  Spare(const Spare&) = delete;
  Spare& operator=(const Spare&) = delete;
  ~Spare() {
    items_.clear();
    items_.swap(*home_);
  }

  Container& operator*() { return items_; }
  Container* operator->() { return &items_; }

 private:
  static Container& spare() {
    thread_local Container items;
    return items;
  }

  Container* home_;
  Container items_;
};

}  // namespace cubind::python
