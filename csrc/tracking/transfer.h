// Converts a tracker to and from a form that is independent of its model: a header, a list of
// locations, and a stream of UserRecord. Both snapshots and model swaps go through this form.
#pragma once

#include "tracking/tracker.h"

namespace nextloc {

struct TrackerHeader {
  StepRule rule;
  uint32_t model_checksum = 0;  // the CRC-32 of the model's header
  StorageLayout layout;
  TrackerState state;
};

class TrackerExporter {
 public:
  // `tracker` must not change while the exporter exists.
  explicit TrackerExporter(const Tracker& tracker);

  TrackerHeader create_header() const;
  const std::vector<LocationRecord>& get_locations() const { return locations_; }
  // Least recent first. `visit` may modify the record.
  void for_each_user(const std::function<void(UserRecord&)>& visit) const;

 private:
  const Tracker& tracker_;
  std::vector<LocationRecord> locations_;
  std::vector<int32_t> location_indices_;  // by code, followed by locations_.size()
};

// Add all the locations, then the users, both in the exporter's order.
class TrackerImporter {
 public:
  // Throws if the step rules of `header` and `model` differ.
  TrackerImporter(const TrackerHeader& header, std::shared_ptr<const Model> model);

  void add_location(LocationRecord record);
  void add_user(UserRecord& record);  // modifies `record`
  Tracker build_tracker();            // call at most once

 private:
  std::shared_ptr<const Model> model_;
  bool is_same_model_;
  TrackerState state_;
  UserStore users_;
  std::vector<int32_t> location_codes_;  // by index; each holds a reference
};

// Returns a tracker with the same users and another model.
Tracker migrate_tracker(const Tracker& tracker, std::shared_ptr<const Model> model);

}  // namespace nextloc
