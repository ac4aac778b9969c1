// Aligned buffers, and integer helpers for sizing arrays and hash tables.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <span>
#include <vector>

#include "base/error.h"

static_assert(std::endian::native == std::endian::little, "model files and ids are little-endian");

namespace nextloc {

// A cache-line-aligned array. It is uninitialized, so untouched pages use no physical memory.
template <class T>
class AlignedBuffer {
 public:
  AlignedBuffer() = default;
  explicit AlignedBuffer(uint64_t size) {
    if (size > PTRDIFF_MAX / sizeof(T)) throw std::bad_alloc();  // reachable on 32-bit CPUs
    data_.reset(static_cast<T*>(operator new(static_cast<size_t>(size) * sizeof(T), kAlignment)));
  }
  T* get() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Deleter {
    void operator()(T* data) const { operator delete(data, kAlignment); }
  };
  std::unique_ptr<T, Deleter> data_;
};

// GCC considers a function that only prefetches to have no effect, and deletes calls to it. The
// empty asm statement prevents that.
inline void prefetch(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");
}

// Mixes every bit of `key` into the low bits, which index the hash tables.
inline uint64_t hash_mix(uint64_t key) {
  key = (key ^ key >> 32) * 0x9E3779B97F4A7C15u;
  return key ^ key >> 32;
}

// The result is at least 2, the minimum slot count of a hash table.
inline size_t next_power_of_two(size_t min_size) {
  return std::bit_ceil(std::max<size_t>(min_size, 2));
}

constexpr int round_up(int value, int multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace nextloc
