// The current time of an event stream in which a minority of the users have wrong timestamps.
//
// A user is active if their latest timestamp is within a timeout of the median of the most recently
// updated fifth of the active users. The watermark is the latest time that a quorum of the active
// users have reached: a tenth of them, at least five, or a majority if that is fewer.
//
// Each user counts once, however many events they send. The watermark depends on no earlier value
// of itself, so a wrong one does not persist.
#pragma once

#include <algorithm>
#include <vector>

#include "config/timestamps.h"

namespace nextloc {

class Watermark {
 public:
  // `times` has each user's latest timestamp, most recently updated user first. Takes linear time.
  Watermark(std::vector<int64_t> times, int64_t timeout_ms) : times_(std::move(times)) {
    if (times_.empty()) return;
    const size_t min_quorum = std::min(kMinQuorum, compute_quorum(times_.size()));
    std::vector<int64_t> sample;
    int64_t median = 0;
    // The definition is recursive. Start from all users, and repeat while over a tenth drop out.
    for (size_t count = SIZE_MAX; times_.size() < count - count / 10;) {
      count = times_.size();
      quorum_ = std::max(min_quorum, count / 10);
      recent_count_ = std::min(count, 2 * quorum_ - 1);
      sample.assign(times_.begin(), times_.begin() + recent_count_);
      median = select_latest(sample, quorum_);
      // Recent users who are far ahead stay for the next round, whose median may be later.
      const size_t protected_count = std::max(recent_count_, count / 2);
      size_t kept_count = 0;
      for (size_t i = 0; i < count; ++i) {
        const int64_t lead = times_[i] - median;
        if (lead >= -timeout_ms && (lead <= timeout_ms || i < protected_count))
          times_[kept_count++] = times_[i];
      }
      times_.resize(kept_count);
    }
    sample = times_;
    std::erase_if(sample, [&](int64_t time) { return time - median > timeout_ms; });
    quorum_ = compute_quorum(sample.size());
    time_ = select_latest(sample, quorum_);
  }

  int64_t get_time() const { return time_; }                 // kNoTime if no user has a timestamp
  size_t get_recent_count() const { return recent_count_; }  // the median's sample size

  // The number of further users who must reach `time` before the watermark can. It may be negative.
  int64_t compute_quorum_deficit(int64_t time) const {
    return static_cast<int64_t>(quorum_) -
           std::ranges::count_if(times_, [&](int64_t other) { return other >= time; });
  }

 private:
  static constexpr size_t kMinQuorum = 5;

  static size_t compute_quorum(size_t user_count) {
    return std::min(user_count / 2 + 1, std::max(kMinQuorum, user_count / 10));
  }

  // Returns the latest of `times` for a `rank` of 1, and so on. Reorders `times`.
  static int64_t select_latest(std::vector<int64_t>& times, size_t rank) {
    const auto selected = times.end() - rank;
    std::nth_element(times.begin(), selected, times.end());
    return *selected;
  }

  std::vector<int64_t> times_;
  size_t quorum_ = 0, recent_count_ = 0;
  int64_t time_ = kNoTime;
};

}  // namespace nextloc
