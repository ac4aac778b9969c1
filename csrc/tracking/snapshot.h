// Serializes a tracker. docs/formats.md describes the format.
#pragma once

#include "base/file_io.h"
#include "tracking/tracker.h"

namespace nextloc {

constexpr uint32_t kSnapshotFormat = 2;

void write_snapshot(const Tracker& tracker, const ByteSink& sink);
// Writes atomically, with mode 0600.
void save_snapshot(const Tracker& tracker, const std::string& path);

// Each option that is set replaces the saved one. Throws kBadArgument for an invalid option, and
// kBadSnapshot, with `source_name` in the message, for data that cannot be restored under `model`.
Tracker load_snapshot(const ByteSource& source, const std::string& source_name,
                      std::shared_ptr<const Model> model, const TrackerOptions& options);

}  // namespace nextloc
