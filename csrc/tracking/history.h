// One user's most recent steps, in packed storage.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>

#include "base/memory.h"

namespace nextloc {

// A ring buffer of integers that grows as it fills. Every element has the byte width of the largest
// so far. The caller stores `max_size`, and must pass the same value in every call.
class History {
 public:
  History() = default;
  History(const History&) = delete;
  History& operator=(const History&) = delete;
  ~History() { std::free(bytes_); }

  int size() const { return size_; }
  uint64_t front() const { return get_value(start_); }
  uint64_t back() const { return get_value(get_back_index()); }

  // Calls visit(value) for each element except the `skip_count` oldest, oldest first.
  template <class Visit>
  void for_each_after(int skip_count, Visit visit) const {
    dispatch_width([&](auto width) {
      const int begin = start_ + skip_count;
      for (int i = begin; i < size_; ++i) visit(load_value(bytes_ + i * width, width));
      for (int i = std::max(begin - size_, 0); i < start_; ++i)
        visit(load_value(bytes_ + i * width, width));
    });
  }

  void for_each(auto visit) const { for_each_after(0, visit); }

  // Overwrites the oldest element if the buffer is full.
  void push_back(uint64_t value, int max_size) {
    const bool is_full = size_ == max_size;
    const int width = std::max<int>(width_, get_required_width(value));
    if (width != width_ || (!is_full && size_ % kCapacityIncrement == 0))
      reallocate(std::min(round_up(size_ + 1, kCapacityIncrement), max_size), width);
    set_value(is_full ? start_ : size_++, value);
    if (is_full) start_ = start_ + 1 == size_ ? 0 : start_ + 1;
  }

  // Prefetches the bytes that push_back will write.
  void prefetch_back(int max_size) const {
    prefetch(bytes_ + (size_ == max_size ? start_ : size_) * width_);
  }

  // The buffer must be empty, and `count` at most `max_size`.
  void assign(const uint64_t* values, int count, int max_size) {
    if (!count) return;
    uint64_t used_bits = 0;
    for (int i = 0; i < count; ++i) used_bits |= values[i];
    reallocate(std::min(round_up(count, kCapacityIncrement), max_size),
               get_required_width(used_bits));
    size_ = static_cast<uint16_t>(count);
    dispatch_width([&, output = bytes_](auto width) {
      for (int i = 0; i < count; ++i) std::memcpy(output + i * width, values + i, width);
    });
  }

  // `value` must not exceed back(), so that it fits the current width.
  void replace_back(uint64_t value) { set_value(get_back_index(), value); }

  void clear() {
    std::free(std::exchange(bytes_, nullptr));
    start_ = size_ = width_ = 0;
  }

 private:
  static constexpr int kCapacityIncrement = 16;  // elements

  int get_back_index() const { return (start_ ? start_ : size_) - 1; }

  static int get_required_width(uint64_t value) {
    for (int width : {2, 4, 5, 6})
      if (value >> 8 * width == 0) return width;
    return 8;
  }

  // Passes width_ as a compile-time constant, so that each memcpy becomes a load or a store.
  template <class Function>
  [[gnu::always_inline]] void dispatch_width(Function function) const {
    if (width_ == 2) return function(std::integral_constant<int, 2>());
    if (width_ == 4) return function(std::integral_constant<int, 4>());
    if (width_ == 5) return function(std::integral_constant<int, 5>());
    if (width_ == 6) return function(std::integral_constant<int, 6>());
    function(std::integral_constant<int, 8>());
  }

  // Uses at most two loads. A memcpy of 5 bytes into 8 would go through the stack.
  template <class Width>
  static uint64_t load_value(const uint8_t* source, Width) {
    constexpr int kLowBytes = std::min(Width::value, 4);
    uint32_t low = 0, high = 0;
    std::memcpy(&low, source, kLowBytes);
    std::memcpy(&high, source + kLowBytes, Width::value - kLowBytes);
    return uint64_t{high} << 32 | low;
  }

  uint64_t get_value(int index) const {
    uint64_t value = 0;
    dispatch_width([&](auto width) { value = load_value(bytes_ + index * width, width); });
    return value;
  }

  void set_value(int index, uint64_t value) {
    dispatch_width([&](auto width) { std::memcpy(bytes_ + index * width, &value, width); });
  }

  void reallocate(int capacity, int width) {
    void* resized = std::realloc(bytes_, static_cast<size_t>(capacity) * width);
    if (!resized) throw std::bad_alloc();
    bytes_ = static_cast<uint8_t*>(resized);
    for (int i = size_ - 1; width != width_ && i >= 0; --i) {  // backwards, to widen in place
      const uint64_t value = get_value(i);
      std::memcpy(bytes_ + i * width, &value, width);
    }
    width_ = static_cast<uint8_t>(width);
  }

  uint8_t* bytes_ = nullptr;
  uint16_t start_ = 0, size_ = 0;  // start_ is 0 until the buffer is full
  uint8_t width_ = 0;              // bytes per element
};

}  // namespace nextloc
