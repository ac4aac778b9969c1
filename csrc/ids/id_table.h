// Hash tables that map ids to dense indices.
#pragma once

#include <unordered_map>
#include <vector>

#include "ids/id.h"

namespace nextloc {

// Assigns indices from 0, and reuses those of erased keys. It uses linear probing with a load
// factor of at most 0.5.
class IdTable {
 public:
  size_t size() const { return keys_.size() - free_indices_.size(); }
  size_t get_index_limit() const { return keys_.size(); }  // exceeds every assigned index
  const IdKey& get_key(int32_t index) const { return keys_[index]; }

  // Returns the key's index, or -1.
  int32_t find(const IdKey& key) const { return slots_[find_slot(key)]; }

  // A lookup in a large table has two cache misses. To overlap those of many lookups, pass all
  // their hashes to prefetch_slot, then to prefetch_keys, and then to find_by_hash.
  void prefetch_slot(uint32_t hash) const { prefetch(&slots_[hash & get_mask()]); }
  void prefetch_keys(uint32_t hash) const {
    for (size_t slot = hash & get_mask(); slots_[slot] >= 0; slot = (slot + 1) & get_mask())
      prefetch(&keys_[slots_[slot]]);
  }
  // Returns the index of some key whose hash has these low 32 bits, or -1.
  int32_t find_by_hash(uint32_t hash) const {
    const auto has_hash = [&](const IdKey& key) {
      return static_cast<uint32_t>(key.hash()) == hash;
    };
    return slots_[probe_slots(hash, has_hash)];
  }

  // `key` must be absent. Returns its index.
  int32_t insert(const IdKey& key) {
    if (2 * (size() + 1) > slots_.size()) grow_slots();
    int32_t index = static_cast<int32_t>(keys_.size());
    if (free_indices_.empty()) {
      keys_.push_back(key);
    } else {
      keys_[index = free_indices_.back()] = key;
      free_indices_.pop_back();
    }
    return slots_[find_slot(key)] = index;
  }

  // Backward-shift deletion leaves no tombstones, so lookups do not degrade as keys are replaced.
  void erase(int32_t index) {
    free_indices_.push_back(index);
    const size_t mask = get_mask();
    size_t empty_slot = find_slot(keys_[index]);
    for (size_t slot = (empty_slot + 1) & mask; slots_[slot] >= 0; slot = (slot + 1) & mask) {
      const size_t probe_distance = (slot - keys_[slots_[slot]].hash()) & mask;
      if (probe_distance < ((slot - empty_slot) & mask)) continue;
      slots_[empty_slot] = slots_[slot];
      empty_slot = slot;
    }
    slots_[empty_slot] = -1;
    keys_[index] = {};
  }

  void clear() {
    if (keys_.empty()) return;
    keys_.clear();
    free_indices_.clear();
    slots_.assign(slots_.size(), -1);
  }

  // The table must be empty. A lower load factor reduces collisions and branch mispredictions.
  void reserve_slots(size_t slot_count) { slots_.assign(next_power_of_two(slot_count), -1); }
  void reserve_keys(size_t key_count) { keys_.reserve(key_count); }

 private:
  size_t get_mask() const { return slots_.size() - 1; }

  // Returns the first slot in the probe sequence that is empty or whose key satisfies `is_match`.
  size_t probe_slots(uint64_t hash, auto is_match) const {
    size_t slot = hash & get_mask();
    while (slots_[slot] >= 0 && !is_match(keys_[slots_[slot]])) slot = (slot + 1) & get_mask();
    return slot;
  }

  size_t find_slot(const IdKey& key) const {
    return probe_slots(key.hash(), [&](const IdKey& other) { return other == key; });
  }

  // The table grows only at a new maximum size, so free_indices_ is empty.
  void grow_slots() {
    constexpr size_t kPrefetchDistance = 16;
    slots_ = std::vector<int32_t>(2 * slots_.size(), -1);
    for (size_t index = 0; index < keys_.size(); ++index) {
      if (index + kPrefetchDistance < keys_.size())
        prefetch_slot(static_cast<uint32_t>(keys_[index + kPrefetchDistance].hash()));
      const size_t empty_slot =
          probe_slots(keys_[index].hash(), [](const IdKey&) { return false; });
      slots_[empty_slot] = static_cast<int32_t>(index);
    }
  }

  std::vector<IdKey> keys_;
  std::vector<int32_t> slots_ = std::vector<int32_t>(16, -1);  // indices into keys_, or -1
  std::vector<int32_t> free_indices_;
};

// An IdTable that also stores the representation with which each id was inserted.
class IdViewTable : private IdTable {
 public:
  using IdTable::find;
  using IdTable::find_by_hash;
  using IdTable::get_index_limit;
  using IdTable::prefetch_keys;
  using IdTable::prefetch_slot;
  using IdTable::reserve_keys;
  using IdTable::reserve_slots;
  using IdTable::size;

  // The result's text is valid until the table is modified.
  IdView get_id(int32_t index) const {
    IdView id;
    id.key = get_key(index);
    id.is_string = is_string_[index];
    if (id.key.get_kind() == IdKey::kLongText)
      id.text = long_texts_.at(index);
    else if (id.key.is_text())  // on a little-endian CPU, the key's bytes are the text
      id.text = {reinterpret_cast<const char*>(&get_key(index)),
                 static_cast<size_t>(id.key.get_kind() - IdKey::kShortText)};
    return id;
  }

  // `id` must be absent. Returns its index.
  int32_t insert(const IdView& id) {
    const int32_t index = IdTable::insert(id.key);
    if (is_string_.size() < get_index_limit()) is_string_.resize(2 * get_index_limit());
    is_string_[index] = id.is_string;
    if (id.key.get_kind() == IdKey::kLongText) long_texts_[index] = id.text;
    return index;
  }

  int32_t find_or_insert(const IdView& id) {
    const int32_t index = find(id.key);
    return index < 0 ? insert(id) : index;
  }

  void erase(int32_t index) {
    if (get_key(index).get_kind() == IdKey::kLongText) {
      // Ids are personal data, so zero the text before freeing it.
      for (volatile char& byte : long_texts_.at(index)) byte = 0;
      long_texts_.erase(index);
    }
    IdTable::erase(index);
  }

  void clear() {
    IdTable::clear();
    if (!long_texts_.empty()) long_texts_.clear();
  }

 private:
  std::vector<bool> is_string_;
  std::unordered_map<int32_t, std::string> long_texts_;
};

}  // namespace nextloc
