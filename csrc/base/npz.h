// Reads arrays from an uncompressed .npz archive, as written by numpy.savez.
#pragma once

#include <map>
#include <string>

#include "base/file_io.h"

namespace nextloc {

struct ArrayType {
  std::string dtype;  // in numpy's notation, such as "<f4"
  std::vector<uint64_t> shape;

  size_t get_item_size() const { return dtype.back() - '0'; }
  uint64_t get_byte_count() const;
};

class NpzArchive {
 public:
  // Reads one member sequentially.
  class MemberReader {
   public:
    uint64_t get_remaining_bytes() const { return remaining_bytes_; }
    // The call that reaches the end of the member verifies its CRC.
    void read(void* output, size_t byte_count);

   private:
    friend class NpzArchive;
    const NpzArchive* archive_;
    std::string name_;
    uint64_t offset_, remaining_bytes_;
    uint32_t crc_ = 0, expected_crc_;
  };

  explicit NpzArchive(ByteSource source);

  bool is_compressed(const std::string& name) const { return get_entry(name).is_compressed; }

  // Throws unless the array has exactly `expected_type` and is in C order.
  MemberReader open_array(const std::string& name, const ArrayType& expected_type) const;
  // Reads a one-dimensional uint8 array of at most `max_size` elements.
  std::string read_byte_array(const std::string& name, size_t max_size) const;

 private:
  struct Entry {
    bool is_compressed;
    uint32_t crc, size, offset;
  };

  const Entry& get_entry(const std::string& name) const;
  void check_bounds(uint64_t offset, uint64_t byte_count) const;
  void read_bytes(uint64_t offset, size_t byte_count, void* output) const;
  // Reads the member's .npy header into `npy_header`. The reader is positioned at the array data.
  MemberReader open_member(const std::string& name, std::string& npy_header) const;

  ByteSource source_;
  std::map<std::string, Entry> entries_;
};

}  // namespace nextloc
