"""A reference implementation of the feature groups "geography" and "fixes".

A position is in units of 1e-7 degrees, or a grid cell's x and y. A projected point is a complex
number, in units of 20 m.
"""

import cmath
import math
from itertools import pairwise, takewhile

from helpers.reference_times import approx_log2p1, clamp_gap

NEIGHBOR_COUNT = 20
GEOGRAPHY_STEP_FEATURE_COUNT, MOTION_FEATURE_COUNT = 5, 6


def dot(a, b):
    return a.real * b.real + a.imag * b.imag


def compute_log_distance(vector):
    return approx_log2p1(dot(vector, vector)) / 4


def compute_cosine(a, b):
    """Return the cosine similarity, which shrinks to 0 if either vector is short."""
    return dot(a, b) / math.sqrt((dot(a, a) + 1) * (dot(b, b) + 1))


class SpatialFeatures:
    """Projects `positions` around the anchor: the window's newest position, which must exist."""

    def __init__(self, geometry, positions, window):
        self.geometry, self.window = geometry, window
        self.positioned_codes = [code for code in reversed(window) if code in positions]
        self.anchor = positions[self.positioned_codes[0]]
        self.points = {code: self.project_position(value) for code, value in positions.items()}

    def project_position(self, position):
        north, east = position[0] - self.anchor[0], position[1] - self.anchor[1]
        if self.geometry == "grid":
            return complex(north, east) * 25
        east, scale = math.remainder(east, 360e7), 111_195 / 1e7 / 20
        if abs(self.anchor[0]) > 85e7:  # an azimuthal equidistant projection around the pole
            sign = math.copysign(1, self.anchor[0])
            point = cmath.rect(90e7 - sign * position[0], math.radians(east / 1e7))
            return complex(sign * (90e7 - abs(self.anchor[0]) - point.real), point.imag) * scale
        return complex(north, east * math.cos(math.radians(self.anchor[0] / 1e7))) * scale

    def find_nearest(self, location_count):
        distances = [(dot(point, point), code) for code, point in self.points.items()]
        return [code for _, code in sorted(distances) if code < location_count][:NEIGHBOR_COUNT]

    def compute_geography_features(self, location_count, step_count):
        """Return {code: features} for locations with a position, and each RNN step's features."""
        window, points, nearest = self.window, self.points, self.find_nearest(location_count)
        modal_point = points[max(self.positioned_codes, key=window.count)]
        previous = next((code for code in reversed(window) if code != window[-1]), None)
        move = -points.get(previous, 0j) if window[-1] in points else 0j
        candidate_features = {
            code: [
                1,
                *(compute_log_distance(point - other) for other in (0, -move, modal_point, move)),
                compute_cosine(point, move),
                1 - nearest.index(code) / NEIGHBOR_COUNT if code in nearest else 0,
            ]
            for code, point in points.items()
        }
        modal_distances = [
            compute_log_distance(points[code] - modal_point) for code in self.positioned_codes
        ]
        window_features = [
            1,
            window[-1] in points,
            compute_log_distance(modal_point),
            sum(modal_distances) / len(modal_distances),
        ]
        padded = [None] * step_count + window
        step_distances = [
            compute_log_distance(points[b] - points[a]) if a in points and b in points else 0
            for a, b in pairwise(padded[-step_count - 1 :])
        ]
        return candidate_features, [[distance, *window_features] for distance in step_distances]

    def compute_fix_features(self, candidates, fixes, seconds, query_seconds):
        """Return {code: features} for candidates with a position, and the motion features.

        `fixes` has a position or None for each step, oldest first. The last must not be None.
        """
        recent_fixes = [
            self.project_position(fix)
            for fix in takewhile(lambda fix: fix is not None, fixes[:-4:-1])
        ]
        fix, previous_fix, oldest_fix = (recent_fixes + recent_fixes[-1:] * 2)[:3]
        move, previous_move = fix - previous_fix, previous_fix - oldest_fix
        next_move = move
        if query_seconds is not None and len(recent_fixes) > 1:
            last_gap = max(clamp_gap(seconds[-1] - seconds[-2]), 1)
            next_move *= min(clamp_gap(query_seconds - seconds[-1]) / last_gap, 4)

        points = {code: self.points[code] for code in candidates if code in self.points}
        references = [fix + factor * next_move for factor in (0, 0.5, 1, 1.5)]
        min_distances = [
            min(abs(point - reference) for point in points.values()) for reference in references
        ]
        candidate_features = {
            code: [
                *(compute_log_distance(point - reference) for reference in references),
                *(
                    (1 + min_distance**2) / (1 + abs(point - reference) ** 2)
                    for min_distance, reference in zip(min_distances, references, strict=True)
                ),
                compute_cosine(point - fix, move),
            ]
            for code, point in points.items()
        }
        return candidate_features, [
            len(recent_fixes) / 3,
            2 * compute_log_distance(move),
            2 * compute_log_distance(previous_move),
            compute_cosine(move, previous_move),
            2 * compute_log_distance(fix),
            compute_cosine(move, fix),
        ]
