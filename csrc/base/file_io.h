// Random-access reads, atomic writes and CRC-32.
#pragma once

#include <functional>
#include <string>

#include "base/memory.h"

namespace nextloc {

// Random access to the bytes of a file or a memory buffer. The caller checks bounds against `size`.
struct ByteSource {
  uint64_t size;
  std::function<void(uint64_t offset, size_t byte_count, void* output)> read;

  static ByteSource from_file(const std::string& path);
  static ByteSource from_memory(const void* data, size_t size);  // `data` must outlive the source
};

using ByteSink = std::function<void(const void* data, size_t size)>;

// Writes a temporary file with mode 0600 through `write_contents`, syncs it, and renames it to
// `path`. An existing file is replaced only if it is empty or starts with `magic`.
void write_private_file_atomically(const std::string& path, std::string_view magic,
                                   const std::function<void(const ByteSink&)>& write_contents);

// Extends `crc`, which is 0 for the first chunk, as zlib's function of this name does.
uint32_t crc32(uint32_t crc, const uint8_t* data, size_t size);

// Reports that a file of `file_size` bytes does not contain the requested byte range.
[[noreturn, gnu::cold]] void throw_truncated_file(uint64_t offset, uint64_t byte_count,
                                                  uint64_t file_size);

}  // namespace nextloc
