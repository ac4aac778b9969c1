#include "tracking/transfer.h"

#include "base/file_io.h"

namespace nextloc {
namespace {

uint32_t compute_model_checksum(const Model& model) {
  return crc32(0, reinterpret_cast<const uint8_t*>(model.get_header().data()),
               model.get_header().size());
}

std::string format_rule(const StepRule& rule) {
  return format_message(
      "slot=", rule.slot_ms / 1000, "s, max_gap=", rule.max_gap_ms / 1000,
      "s, moves=", rule.moves ? "true" : "false",
      rule.resolution < 0 ? "" : format_message(", resolution=", rule.resolution));
}

}  // namespace

TrackerExporter::TrackerExporter(const Tracker& tracker)
    : tracker_(tracker), location_indices_(tracker.get_location_index().get_code_limit()) {
  tracker.get_users().get_locations().for_each_location(
      [&](int32_t code, const LocationRecord& record) {
        location_indices_[code] = static_cast<int32_t>(locations_.size());
        locations_.push_back(record);
      });
  location_indices_.push_back(static_cast<int32_t>(locations_.size()));
}

TrackerHeader TrackerExporter::create_header() const {
  return {.rule = tracker_.get_model().get_config().rule,
          .model_checksum = compute_model_checksum(tracker_.get_model()),
          .layout = tracker_.get_users().get_layout(),
          .state = tracker_.get_state()};
}

void TrackerExporter::for_each_user(const std::function<void(UserRecord&)>& visit) const {
  const UserStore& users = tracker_.get_users();
  const auto record = std::make_unique<UserRecord>();
  for (int32_t row = users.get_oldest_row(); row >= 0; row = users[row].newer_row) {
    users.export_user(row, location_indices_, *record);
    visit(*record);
  }
}

TrackerImporter::TrackerImporter(const TrackerHeader& header, std::shared_ptr<const Model> model)
    : model_(std::move(model)),
      is_same_model_(header.model_checksum == compute_model_checksum(*model_)),
      state_(header.state),
      users_(*model_, state_.limits, header.layout) {
  const StepRule& rule = model_->get_config().rule;
  if (header.rule != rule)
    throw_invalid_argument("step rule mismatch: tracker has ", format_rule(header.rule),
                           "; model has ", format_rule(rule),
                           "; train the model with the same --step, --max-gap and --resolution, or "
                           "start a new tracker");
  TrackerMetrics& metrics = state_.metrics;
  if (!is_same_model_) metrics.accuracy = metrics.stay_rate = metrics.unknown_rate = {};
  metrics.resize_for_rule(rule);
}

void TrackerImporter::add_location(LocationRecord record) {
  record.id.is_stored = true;
  LocationStore& locations = users_.get_locations();
  location_codes_.push_back(locations.acquire_location(record));
  locations.supply_position(location_codes_.back(), record, LocationStore::kUnknownSupplier);
}

void TrackerImporter::add_user(UserRecord& record) {
  if (!is_same_model_) record.metadata.clear_predictions();
  users_.import_user(record, location_codes_, state_.metrics.evicted_count);
}

Tracker TrackerImporter::build_tracker() {
  for (int32_t code : location_codes_) users_.get_locations().release_location(code);
  return {std::move(model_), std::move(state_), std::move(users_)};
}

Tracker migrate_tracker(const Tracker& tracker, std::shared_ptr<const Model> model) {
  const TrackerExporter exporter(tracker);
  TrackerImporter importer(exporter.create_header(), std::move(model));
  for (const LocationRecord& record : exporter.get_locations()) importer.add_location(record);
  exporter.for_each_user([&](UserRecord& record) { importer.add_user(record); });
  return importer.build_tracker();
}

}  // namespace nextloc
