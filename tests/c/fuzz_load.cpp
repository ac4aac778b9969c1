// The libFuzzer target of scripts/fuzz. It loads a model file and then runs predictions.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>

#include "config/model_config.h"
#include "nextloc.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace {

// A raw mutation would almost always fail a CRC check, so the custom mutator unpacks the archive,
// mutates one member, and repacks it.
using Members = std::map<std::string, std::string>;
constexpr size_t kLocalHeaderBytes = 30, kNpyPreambleBytes = 10, kMaxMemberBytes = 20'000;

size_t read_integer(const std::string& bytes, size_t offset, int size) {
  uint32_t value = 0;
  if (offset + size <= bytes.size()) std::memcpy(&value, &bytes[offset], size);
  return value;
}

std::string encode_integer(uint64_t value, int size) {
  return {reinterpret_cast<char*>(&value), size_t(size)};
}

Members unpack_archive(const std::string& file) {
  Members members;
  for (size_t offset = 0; read_integer(file, offset, 4) == 0x04034B50;) {
    const size_t size = read_integer(file, offset + 22, 4),
                 name_size = read_integer(file, offset + 26, 2);
    const size_t data_offset =
        offset + kLocalHeaderBytes + name_size + read_integer(file, offset + 28, 2);
    if (data_offset + size > file.size()) break;
    members[file.substr(offset + kLocalHeaderBytes, name_size)] = file.substr(data_offset, size);
    offset = data_offset + size;
  }
  return members;
}

std::string pack_archive(const Members& members) {
  const auto make_zeros = [](size_t count) { return std::string(count, '\0'); };
  std::string file, directory;
  for (const auto& [name, data] : members) {
    const uint32_t crc =
        nextloc::crc32(0, reinterpret_cast<const uint8_t*>(data.data()), data.size());
    const std::string shared_fields =
        make_zeros(10) + encode_integer(crc, 4) + encode_integer(data.size(), 4) +
        encode_integer(data.size(), 4) + encode_integer(name.size(), 2) + make_zeros(2);
    directory += "PK\1\2" + make_zeros(2) + shared_fields + make_zeros(10) +
                 encode_integer(file.size(), 4) + name;
    file += "PK\3\4" + shared_fields + name + data;
  }
  return file + directory + "PK\5\6" + make_zeros(6) + encode_integer(members.size(), 2) +
         encode_integer(directory.size(), 4) + encode_integer(file.size(), 4) + make_zeros(2);
}

std::string get_npy_data(const std::string& npy) {
  return npy.substr(
      std::min(npy.size(), kNpyPreambleBytes + read_integer(npy, kNpyPreambleBytes - 2, 2)));
}

std::string encode_npy(const nextloc::ArrayType& type, const std::string& data) {
  std::string shape;
  for (uint64_t size : type.shape) shape += (shape.empty() ? "" : ", ") + std::to_string(size);
  const std::string npy_header = "{'descr': '" + type.dtype +
                                 "', 'fortran_order': False, 'shape': (" + shape +
                                 (type.shape.size() == 1 ? ",), }" : "), }");
  return std::string("\x93NUMPY\1\0", 8) + encode_integer(npy_header.size(), 2) + npy_header + data;
}

std::string mutate_bytes(std::string bytes, size_t max_growth) {
  const size_t size = bytes.size();
  bytes.resize(std::max<size_t>(size + max_growth, 1));
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), size, bytes.size()));
  return bytes;
}

// Also resizes the tensors to match the mutated header, so that unusual sizes reach the kernels.
void mutate_header(Members& members, std::minstd_rand& random) {
  std::string header = get_npy_data(members["header.npy"]);
  const size_t offset = header.find_first_of("0123456789", random() % (header.size() + 1));
  if (random() % 2 && offset < header.size())
    header.replace(offset, header.find_first_not_of("0123456789", offset) - offset,
                   std::to_string(random() % (2 << random() % 11)));
  else
    header = mutate_bytes(header, 32);
  members["header.npy"] = encode_npy({"|u1", {header.size()}}, header);
  try {
    for (const auto& [name, type] : nextloc::ModelConfig::parse(header).get_tensor_specs()) {
      if (type.get_byte_count() > kMaxMemberBytes) continue;
      std::string data = get_npy_data(members[name + ".npy"]);
      data.resize(type.get_byte_count());
      members[name + ".npy"] = encode_npy(type, data);
    }
  } catch (const nextloc::Error&) {
    // The header is invalid, which the loader must also detect.
  }
}

void check_result(nextloc_status status, const nextloc_prediction* predictions, size_t count) {
  double total = 0;
  for (size_t i = 0; i < count; ++i) {
    if (!(predictions[i].probability >= 0) || !predictions[i].location.text) std::abort();
    total += predictions[i].probability;
  }
  if (status == NEXTLOC_INTERNAL || total > 1.01) std::abort();
}

void run_predictions(const nextloc_model* model) {
  constexpr size_t kMaxResults = 80;
  nextloc_scratch* workspace;
  nextloc_tracker* tracker;
  if (nextloc_scratch_new(model, &workspace) || nextloc_tracker_new(model, nullptr, &tracker))
    std::abort();
  // The models in the seed corpus have the ids 0, 1, 2 and so on.
  std::vector<nextloc_id> ids(nextloc_model_window(model));
  for (size_t i = 0; i < ids.size(); ++i) ids[i].number = i * i % 7 % 4;
  const nextloc_id extra_ids[] = {
      {nullptr, 1}, {"elsewhere", 0}, {"1:2", 0}, {"NA", 0}, {"2.0", 0}};
  std::vector<int64_t> times;
  std::vector<nextloc_position> positions;
  const nextloc_position points[] = {{47.3, 8.5}, {47.31, 8.5}, {NAN, NAN}, {-90, 180}, {9, -180}};
  for (int64_t i = 0; i < static_cast<int64_t>(ids.size()); ++i) {
    times.push_back(1'700'000'000'000 + i * i * i * 30'000);
    positions.push_back(points[i % 5]);
  }
  const nextloc_window window{ids.data(), ids.size(), nullptr, nullptr};
  const nextloc_window detailed_window{ids.data(), ids.size(), times.data(), positions.data()};
  const nextloc_query allowed_query{nullptr, extra_ids, 3, 0};
  nextloc_prediction predictions[kMaxResults];
  size_t count;
  int64_t time = 0;
  for (const nextloc_id& extra_id : extra_ids) {
    ids[time / 1000 % ids.size()] = extra_id;
    nextloc_status status =
        nextloc_predict(workspace, &window, nullptr, predictions, kMaxResults, &count);
    check_result(status, predictions, count);
    status = nextloc_candidates(workspace, &window, time % 2000 ? &allowed_query : nullptr, 0.9,
                                predictions, kMaxResults, &count);
    check_result(status, predictions, count);
    int64_t query_time = times.back() + time;
    const nextloc_query timed_query{&query_time, nullptr, 0, 0};
    status = nextloc_predict(workspace, &detailed_window, time ? &timed_query : nullptr,
                             predictions, kMaxResults, &count);
    check_result(status, predictions, count);
    const nextloc_event event{extra_ids[0], extra_id, &(time += 61'000),
                              points + (&extra_id - extra_ids)};
    check_result(nextloc_tracker_update(tracker, &event, nullptr), predictions, 0);
    status = nextloc_tracker_predict(tracker, event.user, nullptr, predictions, 3, &count);
    check_result(status, predictions, count);
    query_time = 2 * time;
    status = nextloc_tracker_predict(tracker, event.user, &timed_query, predictions, 3, &count);
    check_result(status, predictions, count);
  }
  nextloc_tracker_free(tracker);
  nextloc_scratch_free(workspace);
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::minstd_rand random(seed);
  Members members = unpack_archive({reinterpret_cast<char*>(data), size});
  const unsigned mutation = random() % 8;
  if (mutation == 0 || members.empty()) return LLVMFuzzerMutate(data, size, max_size);  // raw bytes
  std::string& npy = std::next(members.begin(), random() % members.size())->second;
  if (mutation == 1) {
    npy = mutate_bytes(npy, 16);
  } else if (mutation < 5) {
    mutate_header(members, random);
  } else {
    const std::string original_data = get_npy_data(npy),
                      mutated_data = mutate_bytes(original_data, 0);
    npy.replace(npy.size() - original_data.size(), mutated_data.size(), mutated_data);
  }
  const std::string file = pack_archive(members);
  if (file.size() > max_size) return LLVMFuzzerMutate(data, size, max_size);
  std::memcpy(data, file.data(), file.size());
  return file.size();
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  nextloc_model* model;
  const nextloc_status status = nextloc_load_memory(data, size, &model);
  if (status == NEXTLOC_INTERNAL || status == NEXTLOC_NO_MEMORY) std::abort();
  if (model) run_predictions(model);
  nextloc_model_free(model);
  return 0;
}
