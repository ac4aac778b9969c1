#include "base/file_io.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstring>
#include <system_error>

namespace nextloc {
namespace {

struct ScopedFile {
  int descriptor = -1;
  ~ScopedFile() {
    if (descriptor >= 0) close(descriptor);
  }
};

[[noreturn]] void throw_read_error(const std::string& path, int error_number) {
  throw Error(Error::kCannotRead,
              format_message(path, ": ", std::generic_category().message(error_number)),
              error_number);
}

[[noreturn]] void throw_write_error(const std::string& path, int error_number) {
  throw Error(
      Error::kCannotWrite,
      format_message("cannot write ", path, ": ", std::generic_category().message(error_number),
                     "; check that the directory exists, is writable and has free space"),
      error_number);
}

bool is_replaceable(const std::string& path, std::string_view magic) {
  struct stat status;
  if (stat(path.c_str(), &status)) return true;
  if (!S_ISREG(status.st_mode)) return false;
  std::string prefix(std::min<uint64_t>(status.st_size, magic.size()), '\0');
  ByteSource::from_file(path).read(0, prefix.size(), prefix.data());
  return prefix.empty() || prefix == magic;
}

// Follows `path` while it is a symlink. Unlike with realpath, the target need not exist.
std::string resolve_symlinks(std::string path) {
  constexpr int kMaxLinkCount = 40;  // as in Linux
  char target[PATH_MAX];
  for (int link_count = 0; link_count < kMaxLinkCount; ++link_count) {
    const ssize_t size = readlink(path.c_str(), target, sizeof target);
    if (size <= 0) return path;
    path.replace(target[0] == '/' ? 0 : path.rfind('/') + 1, path.size(), target, size);
  }
  throw_write_error(path, ELOOP);
}

// For slicing-by-16: table n handles a byte that is followed by n more.
constexpr size_t kSliceCount = 16;
using CrcTables = std::array<std::array<uint32_t, 256>, kSliceCount>;

// Not constexpr or a lambda, which would store the 16 KB result in the library.
[[gnu::noinline]] CrcTables build_crc_tables() {
  CrcTables tables;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t value = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) value = value >> 1 ^ (value & 1 ? 0xEDB88320 : 0);
      table[byte] = value;
    }
  }
  return tables;
}

}  // namespace

// On a Zen 5 core 2 MB take 0.4 ms, compared with 4.4 ms for a bytewise loop.
uint32_t crc32(uint32_t crc, const uint8_t* data, size_t size) {
  static const CrcTables tables = build_crc_tables();
  crc = ~crc;
  for (; size >= kSliceCount; size -= kSliceCount, data += kSliceCount) {
    uint32_t next_crc = 0;
#pragma GCC unroll 16
    for (size_t i = kSliceCount; i-- > 4;) next_crc ^= tables[kSliceCount - 1 - i][data[i]];
    for (size_t i = 0; i < 4; ++i)
      next_crc ^= tables[kSliceCount - 1 - i][(data[i] ^ crc >> 8 * i) & 0xFF];
    crc = next_crc;
  }
  for (; size; --size) crc = crc >> 8 ^ tables[0][(crc ^ *data++) & 0xFF];
  return ~crc;
}

void throw_truncated_file(uint64_t offset, uint64_t byte_count, uint64_t file_size) {
  throw_invalid_argument("truncated file: need bytes ", offset, "-", offset + byte_count - 1,
                         ", file size is ", file_size);
}

ByteSource ByteSource::from_file(const std::string& path) {
  const auto file = std::make_shared<ScopedFile>();
  file->descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  struct stat status;
  if (file->descriptor < 0 || fstat(file->descriptor, &status)) throw_read_error(path, errno);
  if (S_ISDIR(status.st_mode)) throw_read_error(path, EISDIR);
  const auto read_bytes = [file, path](uint64_t offset, size_t byte_count, void* output) {
    for (size_t bytes_read = 0; bytes_read < byte_count;) {
      const ssize_t result =
          pread(file->descriptor, static_cast<char*>(output) + bytes_read, byte_count - bytes_read,
                static_cast<off_t>(offset + bytes_read));
      if (result < 0 && errno != EINTR) throw_read_error(path, errno);
      if (result == 0) throw_truncated_file(offset, byte_count, offset + bytes_read);
      bytes_read += std::max<ssize_t>(result, 0);
    }
  };
  return {static_cast<uint64_t>(status.st_size), read_bytes};
}

ByteSource ByteSource::from_memory(const void* data, size_t size) {
  return {size, [data](uint64_t offset, size_t byte_count, void* output) {
            std::memcpy(output, static_cast<const char*>(data) + offset, byte_count);
          }};
}

void write_private_file_atomically(const std::string& path, std::string_view magic,
                                   const std::function<void(const ByteSink&)>& write_contents) {
  // Renaming over a symlink would leave the old private data in the link's target.
  const std::string target_path = resolve_symlinks(path);
  const auto check_syscall = [&](bool succeeded) {
    if (!succeeded) throw_write_error(target_path, errno);
  };
  const std::string directory_path = target_path.substr(0, target_path.rfind('/') + 1) + ".";
  const ScopedFile directory{open(directory_path.c_str(), O_RDONLY | O_CLOEXEC)};
  check_syscall(directory.descriptor >= 0);
  // The temporary file has a fixed name, so that the next write removes one left by a crash.
  // Concurrent writers must therefore be serialized.
  while (flock(directory.descriptor, LOCK_EX) && errno == EINTR) continue;
  if (!is_replaceable(target_path, magic))
    throw Error(Error::kCannotWrite,
                target_path + " exists and has a different file type; move it, or use another path",
                EEXIST);
  const std::string temporary_path = target_path + ".unfinished";
  unlink(temporary_path.c_str());
  const ScopedFile file{
      open(temporary_path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)};
  check_syscall(file.descriptor >= 0);
  try {
    write_contents([&](const void* data, size_t size) {
      for (size_t bytes_written = 0; bytes_written < size;) {
        const ssize_t result = write(
            file.descriptor, static_cast<const char*>(data) + bytes_written, size - bytes_written);
        check_syscall(result >= 0 || errno == EINTR);
        bytes_written += std::max<ssize_t>(result, 0);
      }
    });
    check_syscall(fsync(file.descriptor) == 0);
    check_syscall(std::rename(temporary_path.c_str(), target_path.c_str()) == 0);
  } catch (const std::exception&) {
    unlink(temporary_path.c_str());
    throw;
  }
  fsync(directory.descriptor);  // makes the rename durable, if the file system supports that
}

}  // namespace nextloc
