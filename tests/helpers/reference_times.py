"""A reference implementation of the feature group "times". Times are whole seconds since 1970."""

import math
from datetime import UTC, datetime
from itertools import accumulate, pairwise

import numpy as np

DAY, WEEK = 86_400, 604_800
FACTOR_ROW_COUNTS = (96, 14, 56, 49, 8)
TIME_FEATURE_COUNT = 17


def approx_log2p1(value):
    mantissa, exponent = math.frexp(1 + value)
    return (exponent - 2 + 2 * mantissa) / 3


def to_log_duration(seconds):
    return approx_log2p1(seconds) / 4


def to_half_octaves(seconds):
    mantissa, exponent = math.frexp(1 + seconds)
    return 2 * (exponent - 1) + (mantissa >= 0.75)


def clamp_gap(seconds):
    """Subtract whole weeks until the gap fits 21 bits."""
    while seconds >= 2**21:
        seconds -= WEEK
    return seconds


def to_day_bin(seconds, bin_count):
    """Round the time of day to the nearest of `bin_count` equally spaced times."""
    return math.floor(seconds * bin_count / DAY + 0.5) % bin_count


def to_day_phase(seconds):
    return 2 * math.pi * to_day_bin(seconds, 96) / 96


def is_weekend(seconds):
    return datetime.fromtimestamp(seconds, UTC).weekday() >= 5


class TimeFeatures:
    """A window's timestamps relative to the query time, or without one to the last step."""

    def __init__(self, window, seconds, query_seconds):
        self.window, self.has_query_time = window, query_seconds is not None
        self.reference_seconds = query_seconds if self.has_query_time else seconds[-1]
        self.query_gap = clamp_gap(self.reference_seconds - seconds[-1])
        self.gaps = [clamp_gap(later - earlier) for earlier, later in pairwise(seconds)]
        self.elapsed = list(accumulate(reversed(self.gaps), initial=self.query_gap))[::-1]

    def get_predecessor_time_row(self, index):
        if index == 0:
            return 48
        if not self.has_query_time:
            return to_day_bin(self.elapsed[index - 1], 48)
        gap_ratio = to_half_octaves(self.gaps[index - 1]) - to_half_octaves(self.query_gap)
        return 15 + np.clip(gap_ratio, -15, 15)

    def get_attention_rows(self, index):
        """Return the step's row in each attention factor."""
        elapsed, padded = self.elapsed[index], [None, None, *self.window]
        second_last, last, code = padded[index : index + 3]
        reference = self.reference_seconds
        is_same_day_type = is_weekend(reference - elapsed) == is_weekend(reference)
        return (
            to_day_bin(elapsed, 96),
            math.floor(elapsed / DAY + 0.5) % 7 + 7 * is_same_day_type,
            min(to_half_octaves(elapsed), 55),
            self.get_predecessor_time_row(index),
            (last == padded[-1]) + 2 * (second_last == padded[-2]) + 4 * (last == code),
        )

    def compute_attention(self, log_weights):
        """Return {code: each head's log-scaled weight sum, then its fraction of the total}."""
        factors, sums = np.split(log_weights, np.cumsum(FACTOR_ROW_COUNTS)[:-1]), {}
        for index, code in enumerate(self.window):
            rows = self.get_attention_rows(index)
            logits = sum(factor[row] for factor, row in zip(factors, rows, strict=True))
            sums[code] = sums.get(code, 0) + np.exp(logits)
        total = sum(sums.values()) + 1e-6
        return {code: [*map(approx_log2p1, value), *value / total] for code, value in sums.items()}

    def compute_step_features(self, step_count):
        window, elapsed, gaps = self.window, self.elapsed, self.gaps
        visit_starts = [i for i in range(len(window)) if i == 0 or window[i] != window[i - 1]]
        # The oldest visit is excluded, because it may have started before the window.
        dwell_times = [
            to_log_duration(elapsed[start] - elapsed[end])
            for start, end in pairwise(visit_starts[1:])
            if window[start] == window[-1]
        ]
        mean_gap = np.mean([to_half_octaves(gap) for gap in gaps]) / 24 if gaps else 0
        query_gap, phase = to_log_duration(self.query_gap), to_day_phase(self.reference_seconds)
        query_features = [
            1,
            query_gap,
            3 * (query_gap - mean_gap) * (len(window) > 1),
            math.cos(to_day_phase(self.query_gap)),
        ]
        window_features = [
            1,
            *(query_features if self.has_query_time else [0] * 4),
            mean_gap,
            to_log_duration(sum(gaps)),
            *(math.cos(phase), math.sin(phase), math.cos(2 * phase), math.sin(2 * phase)),
            is_weekend(self.reference_seconds),
            to_log_duration(elapsed[visit_starts[-1]] - elapsed[-1]),
            approx_log2p1(len(dwell_times)),
            *((np.mean(dwell_times), dwell_times[-1]) if dwell_times else (0, 0)),
        ]
        step_gaps = ([0] * step_count + gaps)[-step_count:]
        return [[to_log_duration(gap), *window_features] for gap in step_gaps]
