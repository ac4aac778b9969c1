// Each section's fields are listed once, in a function whose Archive is a Writer or a Reader.
#include "tracking/snapshot.h"

#include "base/utf8.h"
#include "tracking/transfer.h"

namespace nextloc {
namespace {

constexpr std::string_view kMagic = "nextloc-tracker\n";
constexpr size_t kChunkBytes = 1 << 18;
enum IdTag : uint8_t { kPositiveId, kNegativeId, kTextId };

class Writer {
 public:
  explicit Writer(const ByteSink& sink) : sink_(sink) {}

  void process_bytes(const void* data, size_t size) {
    if (size > kChunkBytes - chunk_size_) return write_unbuffered(data, size);
    std::memcpy(chunk_.get() + chunk_size_, data, size);
    chunk_size_ += size;
  }
  void operator()(const auto&... values) { (process_bytes(&values, sizeof values), ...); }
  void process_time(int64_t time, int64_t /*unit_ms*/ = 1) { (*this)(time); }
  void process_count(uint32_t count, size_t /*element_bytes*/) { (*this)(count); }
  static uint32_t get_format() { return kSnapshotFormat; }
  void process_format1_watermark(TrackerLimits /*limits*/) {}
  void process_metadata(const UserMetadata& metadata) { (*this)(metadata); }

  void process_id(const IdView& id) {
    if (!id.is_string)
      return (*this)(id.key.get_kind() == IdKey::kNegative ? kNegativeId : kPositiveId, id.key.low);
    IdView::DigitBuffer digits;
    const std::string_view text = id.to_string(digits);
    (*this)(kTextId, static_cast<uint32_t>(text.size()));
    process_bytes(text.data(), text.size());
  }

  void write_checksum() {
    flush_chunk();
    sink_(&crc_, sizeof crc_);
  }

 private:
  void write_to_sink(const void* data, size_t size) {
    crc_ = crc32(crc_, static_cast<const uint8_t*>(data), size);
    sink_(data, size);
  }
  void flush_chunk() { write_to_sink(chunk_.get(), std::exchange(chunk_size_, 0)); }
  [[gnu::noinline]] void write_unbuffered(const void* data, size_t size) {
    flush_chunk();
    write_to_sink(data, size);
  }

  const ByteSink& sink_;
  AlignedBuffer<char> chunk_{kChunkBytes};
  size_t chunk_size_ = 0;
  uint32_t crc_ = 0;
};

// Reads the bytes before the trailing checksum.
class Reader {
 public:
  explicit Reader(const ByteSource& source)
      : source_(source), end_offset_(source.size - sizeof(uint32_t)) {}

  uint64_t get_remaining_bytes() const {
    return end_offset_ - source_offset_ + (chunk_.size() - chunk_offset_);
  }

  // Consumes the whole source.
  bool verify_checksum() {
    uint32_t crc = 0, expected_crc;
    for (; source_offset_ < end_offset_; crc = crc32(crc, chunk_.data(), chunk_.size()))
      read_chunk();
    source_.read(end_offset_, sizeof expected_crc, &expected_crc);
    return crc == expected_crc;
  }

  // Inlining gives each memcpy a constant size, which makes a restore 25% faster.
  [[gnu::always_inline]] void process_bytes(void* data, size_t size) {
    if (size >= chunk_.size() - chunk_offset_) return read_across_chunks(data, size);
    std::memcpy(data, &chunk_[chunk_offset_], size);
    chunk_offset_ += size;
  }
  void operator()(auto&... values) { (read_value(values), ...); }
  void process_time(int64_t& time, int64_t unit_ms = 1) {
    read_value(time);
    const int64_t max_time = kMaxTime / unit_ms;
    check_argument(time == kNoTime || (time >= -max_time - 1 && time <= max_time), "timestamp ",
                   time, " is out of range");
  }
  // Checks that the file can hold `count` elements, which bounds the caller's allocation.
  void process_count(uint32_t& count, size_t element_bytes) {
    read_value(count);
    require_bytes(uint64_t{count} * element_bytes);
  }

  uint32_t get_format() const { return format_; }
  void read_format() { read_value(format_); }

  // Format 1's watermark may be wrong, so it is used only to convert the users' idle times.
  void process_format1_watermark(TrackerLimits limits) {
    int64_t watermark, idle_epoch;
    char last_event[18];
    process_time(watermark);
    read_value(last_event);
    process_time(idle_epoch);
    if (watermark == kNoTime || idle_epoch == kNoTime) return;
    limits.apply_options({});  // validates them
    format1_elapsed_ms_ = watermark - idle_epoch;
    format1_tick_ms_ = limits.get_tick_ms();
  }

  void process_metadata(UserMetadata& metadata) {
    if (format_ > 1) return read_value(metadata);
    uint8_t late_event_count;
    uint16_t max_skew_minutes, predictions[2];
    uint32_t last_seen_seconds;  // since the idle epoch
    (*this)(late_event_count, max_skew_minutes, predictions, last_seen_seconds);
    metadata = {.pending_predictions = {predictions[0], predictions[1]},
                .jump_minutes = max_skew_minutes,
                .is_contradicted = late_event_count > 0};
    const int64_t idle_ms = format1_elapsed_ms_ - int64_t{1000} * last_seen_seconds;
    if (format1_tick_ms_) metadata.add_idle_ticks(idle_ms / format1_tick_ms_);
  }

  // The id's text is valid until the next call.
  void process_id(IdView& id) {
    uint8_t tag;
    read_value(tag);
    if (tag == kTextId) {
      uint32_t size;
      process_count(size, 1);
      text_.resize(size);
      process_bytes(text_.data(), size);
      check_argument(is_utf8(text_), "an id is not valid UTF-8");
      id = IdView(std::string_view(text_));
    } else {
      uint64_t number;
      read_value(number);
      id = tag == kNegativeId ? IdView(static_cast<int64_t>(number)) : IdView(number);
    }
  }

 private:
  void require_bytes(uint64_t size) const {
    check_argument(size <= get_remaining_bytes(), "truncated file: need ", size, " bytes, but ",
                   get_remaining_bytes(), " remain");
  }

  void read_value(auto& value) { process_bytes(&value, sizeof value); }
  void read_value(bool& value) {
    uint8_t byte;
    read_value(byte);
    value = byte;
  }

  [[gnu::noinline]] void read_across_chunks(void* data, size_t size) {
    require_bytes(size);
    for (char* output = static_cast<char*>(data); size;) {
      if (chunk_offset_ == chunk_.size()) read_chunk();
      const size_t copy_size = std::min(size, chunk_.size() - chunk_offset_);
      std::memcpy(output, &chunk_[chunk_offset_], copy_size);
      output += copy_size;
      chunk_offset_ += copy_size;
      size -= copy_size;
    }
  }

  void read_chunk() {
    const uint64_t size = std::min<uint64_t>(kChunkBytes, end_offset_ - source_offset_);
    chunk_.resize(static_cast<size_t>(size));
    source_.read(source_offset_, chunk_.size(), chunk_.data());
    source_offset_ += size;
    chunk_offset_ = 0;
  }

  const ByteSource& source_;
  uint64_t end_offset_, source_offset_ = 0;
  std::vector<uint8_t> chunk_;
  size_t chunk_offset_ = 0;
  std::string text_;
  uint32_t format_ = 0;
  int64_t format1_elapsed_ms_ = 0, format1_tick_ms_ = 0;
};

template <class Archive>
void serialize_header(Archive& archive, TrackerHeader& header) {
  StepRule& rule = header.rule;
  TrackerState& state = header.state;
  archive(rule.slot_ms, rule.max_gap_ms, rule.moves, rule.resolution);
  archive(header.model_checksum, header.layout.has_gaps);
  archive(state.limits.capacity, state.limits.idle_seconds, state.limits.history);
  if (archive.get_format() == 1) {
    archive.process_format1_watermark(state.limits);
  } else {
    archive(header.layout.max_history_size, header.layout.has_motion);
    archive.process_time(state.expiry.time);
    archive(state.expiry.quorum_deficit, state.expiry.event_budget);
  }
  state.metrics.resize_for_rule(rule);
  state.metrics.serialize(archive);
}

template <class Archive>
void serialize_location(Archive& archive, LocationRecord& location) {
  archive.process_id(location.id);
  archive(location.position);
  bool is_personal = location.fix == location.position;
  if (archive.get_format() > 1) archive(is_personal);
  location.fix = is_personal || archive.get_format() == 1 ? location.position : Position{};
}

template <class Archive, class T>
void serialize_list(Archive& archive, std::vector<T>& list) {
  uint32_t count = static_cast<uint32_t>(list.size());
  archive.process_count(count, sizeof(T));
  list.resize(count);
  for (T& element : list) archive(element);
}

// Every field except the steps, which StepCodec handles.
template <class Archive>
void serialize_user(Archive& archive, UserRecord& user) {
  archive.process_id(user.id);
  archive.process_time(user.time);
  archive.process_time(user.motion.last_step_seconds, 1000);
  archive(user.location);
  archive.process_metadata(user.metadata);
  archive(user.motion.fixes, user.step_count);
  serialize_list(archive, user.dwells);
  if (archive.get_format() > 1) serialize_list(archive, user.supplied_locations);
}

// Packs each step into the fewest whole bytes that fit this snapshot's location indices and gaps.
class StepCodec {
 public:
  StepCodec(bool has_gaps, uint64_t location_count) : unused_bits_(has_gaps ? 0 : kGapBits) {
    while ((location_count << kGapBits >> unused_bits_) >> 8 * step_bytes_) ++step_bytes_;
  }

  void write_steps(Writer& writer, const UserRecord& user) {
    for (size_t i = 0; i < user.step_count; ++i) {
      const uint64_t step = user.steps[i] >> unused_bits_;
      // The next step overwrites the excess bytes.
      std::memcpy(packed_ + i * step_bytes_, &step, sizeof step);
    }
    writer.process_bytes(packed_, user.step_count * step_bytes_);
  }

  void read_steps(Reader& reader, UserRecord& user) {
    check_argument(user.step_count <= kMaxWindow, "a user has ", user.step_count,
                   " steps; expected at most ", kMaxWindow);
    reader.process_bytes(packed_, user.step_count * step_bytes_);
    const uint64_t mask = (uint64_t{1} << 8 * step_bytes_) - 1;
    for (size_t i = 0; i < user.step_count; ++i) {
      uint64_t step;
      std::memcpy(&step, packed_ + i * step_bytes_, sizeof step);
      user.steps[i] = (step & mask) << unused_bits_;
    }
  }

 private:
  int unused_bits_;
  size_t step_bytes_ = 1;  // at most 7
  char packed_[kMaxWindow * sizeof(uint64_t)] = {};
};

// Checks the magic bytes, the checksum and the format, and leaves `reader` at the header.
void check_preamble(const ByteSource& source, Reader& reader) {
  std::string magic(kMagic.size(), '\0');
  if (source.size >= magic.size() + 2 * sizeof(uint32_t)) {
    reader.process_bytes(magic.data(), magic.size());
    reader.read_format();
  }
  const uint32_t format = reader.get_format();
  check_argument(magic == kMagic, "it is not a tracker snapshot");
  check_argument(Reader(source).verify_checksum(),
                 "checksum mismatch: the file is corrupt or truncated; use an earlier copy, or "
                 "start a new tracker");
  check_argument(format >= 1 && format <= kSnapshotFormat, "it has format ", format,
                 "; upgrade nextloc-min to the release that wrote it");
}

// Reads the locations and the users. A null `importer` only skips them. Extends `layout` to fit
// them.
void read_records(Reader& reader, StorageLayout& layout, TrackerImporter* importer,
                  bool resets_idle_ticks = false) {
  uint32_t location_count, user_count;
  reader(location_count, user_count);
  for (uint32_t i = 0; i < location_count; ++i) {
    LocationRecord location;
    serialize_location(reader, location);
    if (importer) importer->add_location(location);
  }
  StepCodec codec(layout.has_gaps, location_count);
  const auto user = std::make_unique<UserRecord>();
  for (uint32_t i = 0; i < user_count; ++i) {
    serialize_user(reader, *user);
    codec.read_steps(reader, *user);
    layout.max_history_size = std::max<int32_t>(layout.max_history_size, user->step_count);
    layout.has_motion |= user->motion.fixes != Fixes{};
    if (resets_idle_ticks) user->metadata.idle_ticks = 0;
    if (importer) importer->add_user(*user);
  }
}

Tracker read_tracker(const ByteSource& source, std::shared_ptr<const Model> model,
                     const TrackerOptions& options) {
  Reader reader(source);
  check_preamble(source, reader);
  TrackerHeader header;
  serialize_header(reader, header);
  TrackerState& state = header.state;
  check_argument(state.expiry.quorum_deficit >= 0 && state.expiry.event_budget >= 0,
                 "its expiry schedule has a negative count");
  const int64_t saved_idle_seconds = state.limits.idle_seconds;
  state.limits.apply_options(options);
  const bool has_new_idle = state.limits.idle_seconds != saved_idle_seconds;
  if (has_new_idle) state.expiry = {};
  if (reader.get_format() == 1) {  // it does not record the whole layout
    Reader lookahead = reader;
    read_records(lookahead, header.layout, nullptr);
  }
  TrackerImporter importer(header, std::move(model));
  read_records(reader, header.layout, &importer, has_new_idle);
  check_argument(!reader.get_remaining_bytes(), "it has ", reader.get_remaining_bytes(),
                 " unexpected bytes after the last user");
  return importer.build_tracker();
}

}  // namespace

void write_snapshot(const Tracker& tracker, const ByteSink& sink) {
  const TrackerExporter exporter(tracker);
  const size_t location_count = exporter.get_locations().size();
  TrackerHeader header = exporter.create_header();
  Writer writer(sink);
  writer.process_bytes(kMagic.data(), kMagic.size());
  writer(kSnapshotFormat);
  serialize_header(writer, header);
  writer(static_cast<uint32_t>(location_count), static_cast<uint32_t>(tracker.size()));
  for (LocationRecord location : exporter.get_locations()) serialize_location(writer, location);
  StepCodec codec(header.layout.has_gaps, location_count);
  exporter.for_each_user([&](UserRecord& user) {
    serialize_user(writer, user);
    codec.write_steps(writer, user);
  });
  writer.write_checksum();
}

void save_snapshot(const Tracker& tracker, const std::string& path) {
  write_private_file_atomically(path, kMagic,
                                [&](const ByteSink& sink) { write_snapshot(tracker, sink); });
}

Tracker load_snapshot(const ByteSource& source, const std::string& source_name,
                      std::shared_ptr<const Model> model, const TrackerOptions& options) {
  options.validate();
  try {
    return read_tracker(source, std::move(model), options);
  } catch (const Error& error) {
    if (error.kind == Error::kCannotRead) throw;
    throw_error(Error::kBadSnapshot, source_name, " cannot be restored: ", error.what());
  }
}

}  // namespace nextloc
