// Exposes the runtime to tests/helpers/kernel_backends.py on CPUs that have no Python. Unlike
// nextloc.h, it can force an instruction set, run batches, and compute a single integer product.
//
// Each request on stdin gets one response on stdout. Both are a uint32 field count, then for each
// field a uint32 size and its bytes. A request's first field is the command. Scalars are decimal
// text, arrays are little-endian, and id lists are tab-separated, with "#7" for the integer 7.
// Any error terminates the process, with its message on stderr.
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <numeric>
#include <sstream>
#include <stdexcept>

#include "c/convert.h"
#include "inference/occupancy.h"
#include "math/dispatch.h"

using namespace nextloc;

namespace {

using Fields = std::vector<std::string>;

nextloc_model model;
std::deque<Workspace> workspaces;  // one per thread
nextloc_tracker* tracker;
constexpr nextloc_id kUser{"user", 0};

template <class T>
std::string encode_array(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

template <class T>
std::vector<T> decode_array(const std::string& field) {
  std::vector<T> values(field.size() / sizeof(T));
  if (!values.empty()) std::memcpy(values.data(), field.data(), values.size() * sizeof(T));
  return values;
}

std::string encode_ids(const LocationIndex& locations, const std::vector<int32_t>& codes) {
  std::string field;
  for (int32_t code : codes) {
    const IdView location = locations.get_id(code);
    field += (location.is_string ? "" : "#") + location.to_string() + '\t';
  }
  return field;
}

// The result points into `token`.
nextloc_id parse_id(const std::string& token) {
  if (token.starts_with('#')) return {nullptr, std::stoll(token.substr(1))};
  return {token.c_str(), 0};
}

std::vector<int32_t> list_known_codes() {
  std::vector<int32_t> codes(model.shared->get_config().location_count);
  std::iota(codes.begin(), codes.end(), 0);
  return codes;
}

void check_status(nextloc_status status) {
  if (status != NEXTLOC_OK) throw std::runtime_error(nextloc_error());
}

Batch make_batch(const std::vector<Context>& contexts) {
  Batch batch{0, contexts.size(), [&](size_t row, ContextBuffer) { return contexts[row]; }, {}};
  batch.is_stored = true;
  const int thread_count = choose_thread_count(*model.shared, contexts.size(), workspaces.size());
  for (int i = 0; i < thread_count; ++i) batch.workspaces.push_back(&workspaces[i]);
  return batch;
}

// The windows of a request. From index 2, each has three fields: its ids, its times and its query
// time. The last two are int64 arrays of milliseconds, and may be empty.
struct Windows {
  explicit Windows(const Fields& request)
      : buffers((request.size() - 2) / 3, model.shared->get_config().window_size) {
    const ModelConfig& config = model.shared->get_config();
    for (size_t index = 2; index < request.size(); index += 3) {
      std::deque<std::string> tokens;
      std::vector<nextloc_id> ids;
      std::istringstream stream(request[index]);
      for (std::string token; std::getline(stream, token, '\t');)
        ids.push_back(parse_id(tokens.emplace_back(token)));
      const ContextBuffer buffer = buffers[contexts.size()];
      contexts.push_back(
          read_window(config, IdArray(ids.data(), ids.size(), "window"), locations, buffer));
      const auto times = decode_array<int64_t>(request.at(index + 1));
      const auto query_time = decode_array<int64_t>(request.at(index + 2));
      if (!times.empty())
        read_times(config, times.data(), times.size(), query_time.empty() ? kNoTime : query_time[0],
                   contexts.back(), buffer);
    }
    for (Context& context : contexts) context.unknown_positions = locations.get_unknown_positions();
  }

  LocationIndex locations = model.shared->create_location_index();
  ContextBuffers buffers;
  std::vector<Context> contexts;
};

Fields list_isas(const Fields&) {
  Fields names;
  for (const Kernels* kernels : get_supported_kernels()) names.push_back(kernels->name);
  return names;
}

// (isa, precision, input_size, stored weights, int8 rows) -> (float32 rows, padded)
Fields multiply_integers(const Fields& request) {
  const Precision precision = request.at(2) == "int4" ? kInt4 : kInt8;
  const int input_size = std::stoi(request.at(3));
  const std::string &weights = request.at(4), &inputs = request.at(5);
  const size_t row_size = compute_row_bytes(precision, input_size),
               row_count = inputs.size() / input_size;
  Matrix matrix(select_kernels(request[1]), weights.size() / row_size, input_size, precision);
  for (int row = 0; row < matrix.get_output_size(); ++row)
    matrix.set_row(row, &weights[row * row_size], 0, 127);
  matrix.select_kernel_set(matrix.is_bounded());
  const size_t stride = matrix.get_padded_input_size();
  std::vector<uint8_t> states(row_count * stride, matrix.get_kernel_set().state_offset);
  for (size_t i = 0; i < inputs.size(); ++i)
    states[i / input_size * stride + i % input_size] += inputs[i];
  const size_t output_size = row_count * matrix.get_padded_output_size();
  const AlignedBuffer<float> output(output_size);
  matrix.multiply(states.data(), stride, row_count, output.get());
  return {encode_array(std::vector(output.get(), output.get() + output_size))};
}

// (isa, thread count, model file) -> (isa, header, location ids). Also resets the tracker.
Fields load_model(const Fields& request) {
  nextloc_tracker_free(tracker);
  tracker = nullptr;
  workspaces.clear();
  const ByteSource source = ByteSource::from_memory(request.at(3).data(), request[3].size());
  model.shared = std::make_shared<Model>(source, "the model", request[1]);
  for (int i = 0; i < std::stoi(request[2]); ++i) workspaces.emplace_back(*model.shared);
  return {nextloc_model_kernel(&model), model.shared->get_header(),
          encode_ids(model.shared->create_location_index(), list_known_codes())};
}

// (name, size in bytes) -> (data)
Fields read_tensor(const Fields& request) {
  std::string data(std::stoul(request.at(2)), '\0');
  model.shared->copy_tensor(request[1], data.data());
  return {data};
}

// (k, one window) -> (ids, float32 probabilities)
Fields predict_window(const Fields& request) {
  const Windows windows(request);
  std::vector<int32_t> codes;
  std::vector<float> values;
  for (const Prediction& prediction :
       workspaces[0].predict(windows.contexts.at(0), {std::stoi(request[1])})) {
    codes.push_back(prediction.code);
    values.push_back(prediction.probability);
  }
  return {encode_ids(windows.locations, codes), encode_array(values)};
}

// (k, windows) -> (ids, float32 probabilities)
Fields predict_batch(const Fields& request) {
  const Windows windows(request);
  const int k = std::stoi(request[1]);
  std::vector<int32_t> codes(windows.contexts.size() * k);
  std::vector<float> values(codes.size());
  compute_top_k(make_batch(windows.contexts), k, codes.data(), values.data());
  return {encode_ids(windows.locations, codes), encode_array(values)};
}

// (unused, windows) -> (float32 probabilities)
Fields predict_proba(const Fields& request) {
  const Windows windows(request);
  std::vector<float> values(windows.contexts.size() * windows.locations.get_known_count());
  compute_probabilities(make_batch(windows.contexts), values.data());
  return {encode_array(values)};
}

// (unused, windows) -> (ids, float64 expected counts; the copy head appends the novel count)
Fields compute_occupancy(const Fields& request) {
  const Windows windows(request);
  Occupancy occupancy(model.shared->get_prior());
  occupancy.add_batch(make_batch(windows.contexts), windows.locations.get_code_limit());
  std::vector<int32_t> codes = list_known_codes();
  for (int32_t code = std::ssize(codes); code < windows.locations.get_code_limit(); ++code)
    if (occupancy.get_expected_count(code)) codes.push_back(code);
  std::vector<double> values;
  for (int32_t code : codes) values.push_back(occupancy.get_expected_count(code));
  if (model.shared->get_config().head_type == HeadType::kCopy)
    values.push_back(occupancy.get_novel_count());
  return {encode_ids(windows.locations, codes), encode_array(values)};
}

// (int32 codes of one window, int32 targets) -> (one TargetScore per target)
Fields score_targets(const Fields& request) {
  const auto codes = decode_array<int32_t>(request.at(1));
  const auto targets = decode_array<int32_t>(request.at(2));
  const std::vector<Context> contexts(targets.size(), {codes.data(), int(codes.size())});
  std::vector<TargetScore> scores(targets.size());
  nextloc::score_targets(make_batch(contexts), targets.data(), scores.data());
  return {encode_array(scores)};
}

// (location id, milliseconds, latitude, longitude) -> ()
Fields update_tracker(const Fields& request) {
  if (!tracker) check_status(nextloc_tracker_new(&model, nullptr, &tracker));
  const int64_t time = std::stoll(request.at(2));
  const nextloc_position position{std::stod(request.at(3)), std::stod(request.at(4))};
  const nextloc_event event{kUser, parse_id(request[1]), &time, &position};
  check_status(nextloc_tracker_update(tracker, &event, nullptr));
  return {};
}

// (k, int64 array of at most one query time) -> (ids as text, float32 probabilities)
Fields query_tracker(const Fields& request) {
  const auto query_time = decode_array<int64_t>(request.at(2));
  const nextloc_query query{query_time.empty() ? nullptr : query_time.data(), nullptr, 0, 0};
  std::vector<nextloc_prediction> predictions(std::stoi(request[1]));
  size_t count;
  check_status(nextloc_tracker_predict(tracker, kUser, &query, predictions.data(),
                                       predictions.size(), &count));
  std::string ids;
  std::vector<float> values;
  for (size_t i = 0; i < count; ++i) {
    ids.append(predictions[i].location.text).push_back('\t');
    values.push_back(predictions[i].probability);
  }
  return {ids, encode_array(values)};
}

// Returns no fields at the end of the input.
Fields read_request() {
  const auto read_size = [] {
    uint32_t size;
    return std::fread(&size, sizeof size, 1, stdin) ? size : 0;
  };
  Fields request(read_size());
  for (std::string& field : request) {
    field.resize(read_size());
    if (std::fread(field.data(), 1, field.size(), stdin) != field.size())
      throw std::runtime_error("truncated request");
  }
  return request;
}

void write_response(const Fields& response) {
  const auto write_size = [](uint32_t size) { std::fwrite(&size, sizeof size, 1, stdout); };
  write_size(response.size());
  for (const std::string& field : response) {
    write_size(field.size());
    std::fwrite(field.data(), 1, field.size(), stdout);
  }
  std::fflush(stdout);
}

}  // namespace

int main() try {
  const std::map<std::string, Fields (*)(const Fields&)> handlers = {
      {"list_isas", list_isas},           {"multiply_integers", multiply_integers},
      {"load_model", load_model},         {"read_tensor", read_tensor},
      {"predict_window", predict_window}, {"predict_batch", predict_batch},
      {"predict_proba", predict_proba},   {"compute_occupancy", compute_occupancy},
      {"score_targets", score_targets},   {"update_tracker", update_tracker},
      {"query_tracker", query_tracker},
  };
  for (Fields request; !(request = read_request()).empty();)
    write_response(handlers.at(request[0])(request));
  nextloc_tracker_free(tracker);
} catch (const std::exception& error) {
  std::fprintf(stderr, "kernel_driver: %s\n", error.what());
  return 1;
}
