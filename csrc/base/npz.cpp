#include "base/npz.h"

#include <algorithm>
#include <cstring>

namespace nextloc {
namespace {

// Zip records, as specified in PKWARE's APPNOTE.
#pragma pack(push, 1)
struct EndOfCentralDirectory {
  char signature[4];
  uint16_t disk, directory_disk, disk_entry_count, entry_count;
  uint32_t directory_size, directory_offset;
  uint16_t comment_length;
};
struct CentralDirectoryHeader {
  char signature[4];
  uint16_t creator_version, required_version, flags, compression_method, time, date;
  uint32_t crc, compressed_size, size;
  uint16_t name_length, extra_length, comment_length, disk, internal_attributes;
  uint32_t external_attributes, offset;
};
struct LocalFileHeader {
  char signature[4];
  uint16_t required_version, flags, compression_method, time, date;
  uint32_t crc, compressed_size, size;
  uint16_t name_length, extra_length;
};
struct NpyPreamble {
  char magic_and_version[8];
  uint16_t header_length;
};
#pragma pack(pop)

constexpr uint32_t kMaxDirectoryBytes = 1 << 20;
constexpr size_t kMaxFieldLength = 40;  // bounds the length of error messages

// Returns the text between `prefix` and `terminator`, or "" if `prefix` is absent. Unprintable
// characters become '?', because error messages quote the result.
std::string extract_field(const std::string& npy_header, std::string_view prefix, char terminator) {
  const size_t prefix_index = npy_header.find(prefix);
  if (prefix_index == std::string::npos) return "";
  const size_t begin = prefix_index + prefix.size();
  std::string field = npy_header.substr(
      begin, std::min(npy_header.find(terminator, begin) - begin, kMaxFieldLength));
  for (char& character : field)
    if (character < ' ' || character > '~') character = '?';
  return field;
}

void check_type(const std::string& name, const std::string& npy_header, const ArrayType& expected) {
  std::string expected_shape;
  for (uint64_t size : expected.shape)
    expected_shape += format_message(expected_shape.empty() ? "" : ", ", size);
  if (expected.shape.size() == 1) expected_shape += ",";
  const std::string dtype = extract_field(npy_header, "'descr': '", '\'');
  check_argument(dtype == expected.dtype, name, " has dtype ", dtype, "; expected ",
                 expected.dtype);
  const std::string shape = extract_field(npy_header, "'shape': (", ')');
  check_argument(shape == expected_shape, name, " has shape (", shape, "); expected (",
                 expected_shape, ")");
  check_argument(extract_field(npy_header, "'fortran_order': ", ',') == "False", name,
                 " is not in C order");
}

}  // namespace

uint64_t ArrayType::get_byte_count() const {
  uint64_t byte_count = get_item_size();
  for (uint64_t size : shape) byte_count *= size;
  return byte_count;
}

NpzArchive::NpzArchive(ByteSource source) : source_(std::move(source)) {
  EndOfCentralDirectory footer{};
  if (source_.size >= sizeof footer)
    read_bytes(source_.size - sizeof footer, sizeof footer, &footer);
  check_argument(
      !std::memcmp(footer.signature, "PK\5\6", 4) && footer.directory_size <= kMaxDirectoryBytes,
      "truncated file or not a .npz archive: its ", source_.size,
      " bytes do not end with a valid zip directory");
  std::string directory(footer.directory_size, '\0');
  read_bytes(footer.directory_offset, directory.size(), directory.data());
  for (size_t offset = 0, index = 0; index < footer.entry_count; ++index) {
    CentralDirectoryHeader header;
    check_argument(offset + sizeof header <= directory.size(), "corrupt zip directory: entry ",
                   index, " is out of bounds");
    std::memcpy(&header, &directory[offset], sizeof header);
    offset += sizeof header;
    entries_[directory.substr(offset, header.name_length)] = {
        .is_compressed = header.compression_method != 0,
        .crc = header.crc,
        .size = header.size,
        .offset = header.offset};
    offset += header.name_length + header.extra_length + header.comment_length;
  }
}

void NpzArchive::check_bounds(uint64_t offset, uint64_t byte_count) const {
  if (offset + byte_count > source_.size) throw_truncated_file(offset, byte_count, source_.size);
}

void NpzArchive::read_bytes(uint64_t offset, size_t byte_count, void* output) const {
  check_bounds(offset, byte_count);
  if (byte_count) source_.read(offset, byte_count, output);
}

const NpzArchive::Entry& NpzArchive::get_entry(const std::string& name) const {
  const auto iterator = entries_.find(name + ".npy");
  check_argument(iterator != entries_.end(), "array ", name, " is missing");
  return iterator->second;
}

NpzArchive::MemberReader NpzArchive::open_member(const std::string& name,
                                                 std::string& npy_header) const {
  const Entry& entry = get_entry(name);
  check_argument(!entry.is_compressed, name, " is compressed; expected an uncompressed member");
  LocalFileHeader header;
  read_bytes(entry.offset, sizeof header, &header);
  MemberReader reader;
  reader.archive_ = this;
  reader.name_ = name;
  reader.offset_ =
      uint64_t{entry.offset} + sizeof header + header.name_length + header.extra_length;
  reader.remaining_bytes_ = entry.size;
  reader.expected_crc_ = entry.crc;
  // Checked up front, so that callers never allocate for data that the file does not contain.
  check_bounds(reader.offset_, reader.remaining_bytes_);

  NpyPreamble preamble;
  reader.read(&preamble, sizeof preamble);
  check_argument(!std::memcmp(preamble.magic_and_version, "\x93NUMPY\1\0", 8), name,
                 " is not a version 1.0 .npy array");
  npy_header.resize(preamble.header_length);
  reader.read(npy_header.data(), npy_header.size());
  return reader;
}

NpzArchive::MemberReader NpzArchive::open_array(const std::string& name,
                                                const ArrayType& expected_type) const {
  std::string npy_header;
  MemberReader reader = open_member(name, npy_header);
  check_type(name, npy_header, expected_type);
  const uint64_t expected_size = expected_type.get_byte_count();
  check_argument(reader.remaining_bytes_ == expected_size, name, " is corrupt: it has ",
                 reader.remaining_bytes_, " data bytes; expected ", expected_size);
  return reader;
}

std::string NpzArchive::read_byte_array(const std::string& name, size_t max_size) const {
  std::string npy_header;
  MemberReader reader = open_member(name, npy_header);
  const uint64_t size = reader.remaining_bytes_;
  check_argument(size <= max_size, name, " has ", size, " bytes; expected at most ", max_size);
  check_type(name, npy_header, {"|u1", {size}});
  std::string data(static_cast<size_t>(size), '\0');
  reader.read(data.data(), data.size());
  return data;
}

void NpzArchive::MemberReader::read(void* output, size_t byte_count) {
  check_argument(byte_count <= remaining_bytes_, name_, " is corrupt: need ", byte_count,
                 " more bytes, but ", remaining_bytes_, " remain");
  archive_->read_bytes(offset_, byte_count, output);
  offset_ += byte_count;
  remaining_bytes_ -= byte_count;
  crc_ = crc32(crc_, static_cast<const uint8_t*>(output), byte_count);
  check_argument(remaining_bytes_ || crc_ == expected_crc_, name_, " is corrupt: CRC mismatch");
}

}  // namespace nextloc
