"""Random models, and a slow reference implementation of the forward pass. Needs only numpy."""

import math
import re
from collections import Counter
from dataclasses import asdict
from itertools import groupby, pairwise, product

import numpy as np

from helpers.reference_spatial import (
    GEOGRAPHY_STEP_FEATURE_COUNT,
    MOTION_FEATURE_COUNT,
    SpatialFeatures,
)
from helpers.reference_times import TIME_FEATURE_COUNT, TimeFeatures, approx_log2p1
from nextloc_min import _kernel, _modelfile
from nextloc_min.schema.record_schema import RecordSchema, get_missing_ids
from nextloc_min.schema.step_rule import StepRule

# Options of create_model_data for a compact model with every feature group.
ALL_FEATURE_GROUPS = {"prior": True, "times": True, "geometry": "degrees", "fixes": True}
MEAN_POSITION = (473_769_000, 85_417_000)  # in units of 1e-7 degrees
SCORER_SIZE = 32
# Candidate features that the RNN's input repeats. For the current location: after_current_fraction,
# first_order_sqrt_probability, dwell_sqrt_probability and popularity. For each step's location:
# is_current, is_previous, step_count, visit_count and popularity.
SUMMARY_COLUMNS = (15, 21, 23, 18)
STEP_COLUMNS = (11, 12, 0, 1, 18)


def encode_transition_key(row_kind, *codes):
    return row_kind << 60 | sum(code << 20 * i for i, code in enumerate(reversed(codes)))


def generate_transition_tables(rng, location_count):
    """Rows are keyed by the first four locations only, so that test windows often match one."""
    key_codes = range(min(location_count, 4))
    code_counts = {0: 1, 1: 1, 2: 2, 4: 2, 5: 2, 6: 2, 7: 2, 3: 3}  # by row kind
    keys = sorted(
        encode_transition_key(row_kind, *codes)
        for row_kind, code_count in code_counts.items()
        for codes in product(key_codes, repeat=code_count)
        if rng.random() < 0.8
    )
    sizes = rng.integers(1, min(location_count, 16) + 1, len(keys)) if keys else []
    codes = [code for size in sizes for code in rng.permutation(location_count)[:size]]
    counts = rng.integers(1, 300, len(codes))
    visitor_counts = rng.integers(2, 500, location_count) * (rng.random(location_count) < 0.9)
    return {
        "keys": np.array(keys, np.uint64),
        "sizes": np.array(sizes, np.uint8),
        "places": np.array(codes, np.int32),
        "counts": counts.astype(np.uint16),
        "people": visitor_counts.astype(np.uint16),
    }


def generate_positions(rng, count, geometry="degrees"):
    """Returns (count, 2) positions, metres to kilometres apart. About 15% are NO_POSITION."""
    if geometry == "grid":
        positions = rng.integers(-6, 7, (count, 2))
    else:
        offsets = rng.normal(size=(count, 2)) * 10 ** rng.uniform(3, 6, (count, 1))
        positions = MEAN_POSITION + offsets
    positions[rng.random(count) < 0.15] = _kernel.NO_POSITION
    return positions.astype(np.int32)


def generate_times(rng, count):
    """Returns sorted Unix times in seconds, with gaps from zero to months. Some are negative."""
    gaps = 10 ** rng.uniform(-0.5, rng.choice([3, 5, 7.2]), count)
    return (rng.integers(-(10**8), 2 * 10**9) + gaps.astype(np.int64).cumsum()).tolist()


def generate_grid_ids(rng, count):
    """Returns cells of a 15 x 15 grid, where many distances tie, and about 15% other ids."""
    cells = [f"x{n // 15 - 7}y{n % 15 - 7}" for n in rng.permutation(225)[:count]]
    return [f"room {i}" if rng.random() < 0.15 else cell for i, cell in enumerate(cells)]


def generate_tensor(rng, header, name, dtype, shape):
    if dtype == "|i1":
        return rng.integers(-127, 128, shape, np.int8)
    if dtype == "|u1":
        weights = rng.integers(-8, 8, (shape[0], header["hidden"]))
        return _modelfile.pack_integer_weights(weights, "int4")
    if name == "positions":
        return generate_positions(rng, shape[0])
    if name.endswith("scale"):
        integer_std = 4.6 if header["precision"] == "int4" else 73
        return (rng.uniform(0.5, 1, shape) / integer_std / header["hidden"] ** 0.5).astype(dtype)
    if name.endswith("weight"):
        return rng.normal(0, 0.8 / shape[1] ** 0.5, shape).astype(dtype)
    return rng.normal(0, {"ages": 0.05, "prior": 1}.get(name, 0.4), shape).astype(dtype)


def create_model_data(
    preset="compact",
    precision="float32",
    locations=20,
    window=6,
    embedding=5,
    hidden=19,
    layers=2,
    seed=0,
    rule=None,
    ids=None,
    prior=False,
    times=False,
    geometry="none",
    fixes=False,
    catalog_only_count=0,
    ages=60,
):
    """Returns a model with random weights. The size parameters are named after header keys.

    The parameters from `prior` on apply only to the compact preset. The last `catalog_only_count`
    locations have no visitor count, as if they came only from --places.
    """
    rng, is_compact = np.random.default_rng(seed), preset == "compact"
    if ids is None:
        ids = generate_grid_ids(rng, locations) if geometry == "grid" else list(range(locations))
    tables = (
        generate_transition_tables(rng, max(len(ids) - catalog_only_count, 0)) if is_compact else {}
    )
    groups = {"embedding": embedding, "prior": prior, "window": True, "transitions": True}
    groups |= {"times": times, "geography": geometry != "none", "fixes": fixes}
    header = _modelfile.create_header(
        preset,
        precision=precision,
        features=[group for group in groups if groups[group]] if is_compact else ["embedding"],
        geometry=geometry,
        locations=len(ids),
        visited=len(tables.get("people", ())),
        window=window,
        steps=min(window, 5) if is_compact else window,
        embedding=embedding,
        hidden=hidden,
        layers=layers,
        units=SCORER_SIZE * is_compact,
        ages=min(window, ages) * is_compact,
        table_rows=len(tables.get("keys", ())),
        table_entries=len(tables.get("places", ())),
        rule=asdict(rule or StepRule()),
        conventions=asdict(RecordSchema(missing=get_missing_ids(ids))),
    )
    arrays = {f"tables.{name}": array for name, array in tables.items()}
    if times:
        header["heads"].append("stay")
        arrays["stay.seconds"] = 60 * np.arange(1, 33, dtype=np.int32)
    for name, (dtype, shape) in _modelfile.get_tensor_specs(header).items():
        if name in arrays:
            arrays[name] = arrays[name].astype(dtype)
        else:
            arrays[name] = generate_tensor(rng, header, name, dtype, shape)
    return _modelfile.ModelData(header, ids, arrays)


def scale_count(count):
    return 0.5 * math.log1p(count)


def get_visitor_count(arrays, code):
    visitor_counts = arrays["tables.people"]
    return int(visitor_counts[code]) if code < len(visitor_counts) else 0


def find_transition_rows(arrays, window, location_count):
    """Returns the six rows that `window` selects, each as {code: count}."""
    offsets = np.cumsum([0, *arrays["tables.sizes"].tolist()])
    entries = list(
        zip(arrays["tables.places"].tolist(), arrays["tables.counts"].tolist(), strict=True)
    )
    rows_by_key = {
        key: dict(entries[offsets[i] : offsets[i + 1]])
        for i, key in enumerate(arrays["tables.keys"].tolist())
    }

    def find_row(row_kind, *codes):
        if not all(code in range(location_count) for code in codes):
            return {}
        return rows_by_key.get(encode_transition_key(row_kind, *codes), {})

    visits = [(code, len(list(run))) for code, run in groupby(window)]
    earlier, previous, current = ([None, None] + [code for code, _ in visits])[-3:]
    older_codes = list(dict.fromkeys(reversed(window)))[2:]
    fallback_rows = filter(None, (find_row(0, code) for code in older_codes))
    return [
        find_row(1, current),
        find_row(3 + min(visits[-1][1], 4), previous, current),
        find_row(2, previous, current),
        find_row(3, earlier, previous, current),
        find_row(0, current) or next(fallback_rows, {}),
        find_row(0, previous) or next(fallback_rows, {}),
    ]


def extract_window_features(arrays, window, location_count, step_count, nearby_codes=()):
    """Returns {candidate code: features}, and the features of the last `step_count` steps."""
    rows, length = find_transition_rows(arrays, window, location_count), len(window)
    visits = [code for code, _ in groupby(window)]
    earlier, previous, current = [None, None, *visits][-3:]
    by_recency = list(dict.fromkeys(reversed(window)))
    successors = [window[i + 1] for i in range(length - 1) if window[i] == current]
    pair_successors = [window[i + 2] for i in range(length - 2) if window[i : i + 2] == window[-2:]]
    moves = list(pairwise(visits))
    candidate_features = {}
    for code in [*by_recency, *(code for row in rows for code in row), *nearby_codes]:
        ages = [length - 1 - i for i in range(length) if window[i] == code]
        counts = [
            len(ages),
            visits.count(code),
            min(ages, default=0),
            by_recency.index(code) if ages else 0,
            successors.count(code),
            pair_successors.count(code),
            sum(visits[i : i + 3] == [previous, current, code] for i in range(len(visits))),
            moves.count((code, current)),
            sum(
                pair == (current, code)
                for distance in (2, 3)
                for pair in zip(visits, visits[distance:], strict=False)
            ),
            moves.count((code, previous)) + moves.count((previous, code)),
        ]
        visitor_count = get_visitor_count(arrays, code)
        features = candidate_features[code] = [
            *map(approx_log2p1, counts),
            *(bool(ages), code == current, code == previous, code == earlier),
            len(ages) / length,
            successors.count(code) / max(len(successors), 1),
            sum(0.5**i for i, successor in enumerate(reversed(successors)) if successor == code),
            sum(0.25 * 0.9375**age for age in ages),
            0.5 * scale_count(visitor_count),
            visitor_count > 0,
        ]
        for row in rows:
            count = row.get(code, 0)
            features += [scale_count(count), math.sqrt(count / max(sum(row.values()), 1))]

    dwell_steps = len(list(next(groupby(reversed(window)))[1]))
    single_visit_count = list(Counter(visits).values()).count(1)
    summary_features = [
        *map(approx_log2p1, (length, len(by_recency), dwell_steps, len(successors))),
        *(count / length for count in (1, len(visits), len(by_recency), single_visit_count)),
        *(candidate_features[current][column] for column in SUMMARY_COLUMNS),
        *(0.5 * scale_count(sum(row.values())) for row in rows[:5]),
    ]
    step_features = []
    for i in range(length - step_count, length):
        features = [0] * 7
        if i >= 0:
            features = [1, i > 0 and window[i] == window[i - 1]]
            features += [candidate_features[window[i]][column] for column in STEP_COLUMNS]
        step_features.append(features + summary_features)
    return candidate_features, np.array(step_features, float)


def compute_softmax(logits):
    exponentials = np.exp(logits - np.max(logits, initial=-np.inf))
    return exponentials / exponentials.sum()


def get_stored_positions(model_data):
    """Returns {code: position} for the known locations that have a position."""
    header, ids, arrays = model_data
    if header["geometry"] == "grid":
        matches = (re.fullmatch(r"x(-?\d+)y(-?\d+)", str(location)) for location in ids)
        return {code: tuple(map(int, cell.groups())) for code, cell in enumerate(matches) if cell}
    pairs = arrays["positions"].tolist() if header["geometry"] == "degrees" else []
    return {code: pair for code, pair in enumerate(pairs) if pair[0] != _kernel.NO_POSITION}


def extract_features(model_data, window, seconds, query_seconds, positions, fixes):
    """Returns {scorer layer name: {candidate code: features}}, and the RNN's step features."""
    header, ids, arrays = model_data
    groups, location_count, step_count = header["features"], len(ids), header["steps"]
    if "times" not in groups or seconds is None:
        seconds = query_seconds = None
    elif header["rule"]["slot"]:
        query_seconds = seconds[-1] + header["rule"]["slot"]
    positions = {**(positions or {}), **get_stored_positions(model_data)}
    has_positions = "geography" in groups and any(code in positions for code in window)
    spatial = SpatialFeatures(header["geometry"], positions, window) if has_positions else None

    nearby_codes = spatial.find_nearest(location_count) if spatial else ()
    candidates, window_features = extract_window_features(
        arrays, window, location_count, step_count, nearby_codes
    )
    scorer_inputs = {"scorer": candidates}
    widths = {
        "times": TIME_FEATURE_COUNT,
        "geography": GEOGRAPHY_STEP_FEATURE_COUNT,
        "fixes": MOTION_FEATURE_COUNT,
    }
    step_features = {
        group: np.zeros((step_count, width)) for group, width in widths.items() if group in groups
    }
    if seconds is not None:
        temporal = TimeFeatures(window, list(seconds)[-len(window) :], query_seconds)
        mode = "at" if temporal.has_query_time else "times"
        attention_table = arrays[f"attention.{mode}"].astype(float)
        scorer_inputs[f"scorer.{mode}"] = temporal.compute_attention(attention_table)
        step_features["times"][:] = temporal.compute_step_features(step_count)
    if spatial:
        scorer_inputs["scorer.geography"], step_features["geography"][:] = (
            spatial.compute_geography_features(location_count, step_count)
        )
    if spatial and "fixes" in groups and fixes and fixes[-1] is not None:
        scorer_inputs["scorer.fixes"], step_features["fixes"][:] = spatial.compute_fix_features(
            candidates, fixes[-len(window) :], seconds, query_seconds
        )
    return scorer_inputs, np.hstack([window_features, *step_features.values()])


def multiply_weights(header, tensors, layer_name, inputs):
    """Applies a layer without its bias. A quantized layer also quantizes its inputs."""
    weights = tensors[f"{layer_name}.weight"]
    if f"{layer_name}.scale" not in tensors:
        return weights @ inputs
    if header["precision"] == "int4":
        words = weights.reshape(len(weights), -1, 4)
        nibbles = np.dstack([words % 16, words // 16]).reshape(len(weights), -1)
        weights = nibbles[:, : len(inputs)] - 8
    return weights @ np.rint(127 * inputs) * tensors[f"{layer_name}.scale"] / 127


def run_encoder(header, tensors, states):
    """Returns the output projection of the last RNN state. `states` is the first layer's input."""
    for layer in range(header["layers"]):
        state, layer_inputs, states = np.zeros(header["hidden"]), states, []
        for inputs in layer_inputs:
            sums = multiply_weights(header, tensors, f"layer{layer}.input", inputs)
            sums += multiply_weights(header, tensors, f"layer{layer}.recurrent", state)
            states.append(state := np.tanh(sums + tensors[f"layer{layer}.input.bias"]))
    return multiply_weights(header, tensors, "head", state) + tensors["head.bias"]


def compute_probabilities(
    model_data, window, seconds=None, query_seconds=None, positions=None, fixes=None
):
    """Returns {code: probability} for a window of codes. The key None is for a novel location.

    `seconds` and `fixes` have one element per step. `positions` maps the codes of unknown
    locations to their positions.
    """
    header, ids, arrays = model_data
    window, location_count, step_count = (
        list(window)[-header["window"] :],
        len(ids),
        header["steps"],
    )
    tensors = {name: array.astype(float) for name, array in arrays.items()}
    embedding = tensors.get("embedding", np.zeros((location_count + 1, 0)))
    padded_codes = ([location_count] * step_count + window)[-step_count:]
    inputs = embedding[np.minimum(padded_codes, location_count)]
    if header["preset"] == "paper":
        return dict(enumerate(compute_softmax(run_encoder(header, tensors, inputs))))

    scorer_inputs, step_features = extract_features(
        model_data, window, seconds, query_seconds, positions, fixes
    )
    query, scorer_bias, scorer_weights, (prior_logit, novel_logit) = np.split(
        run_encoder(header, tensors, np.hstack([inputs, step_features])),
        np.cumsum([header["embedding"], SCORER_SIZE, SCORER_SIZE]),
    )
    logits = [prior_logit if location_count else -np.inf, novel_logit]
    codes_by_age = window[::-1][: header["ages"]]
    for code in scorer_inputs["scorer"]:
        ages = [age for age, step_code in enumerate(codes_by_age) if step_code == code]
        hidden = scorer_bias + tensors["ages"][ages].sum(axis=0)
        for layer_name, features in scorer_inputs.items():
            if code in features:
                hidden += tensors[f"{layer_name}.weight"] @ np.array(features[code], float)
        embedding_logit = embedding[min(code, location_count)] @ query
        logits.append(np.maximum(hidden, 0) @ scorer_weights + embedding_logit)
    prior_mass, novel_probability, *candidate_probabilities = compute_softmax(np.array(logits))
    visitor_counts = [get_visitor_count(arrays, code) + 0.5 for code in range(location_count)]
    prior = compute_softmax(tensors.get("prior", np.log(visitor_counts)))
    probabilities = Counter(dict(enumerate(prior_mass * prior)))
    probabilities.update(dict(zip(scorer_inputs["scorer"], candidate_probabilities, strict=True)))
    return {**probabilities, None: novel_probability}
