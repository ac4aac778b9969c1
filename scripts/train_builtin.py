"""Trains the built-in model: the compact preset with no vocabulary and no transition tables.

DATA_DIR contains phones/ and taxis/, as docs/benchmarks.md describes. Their test splits are not
read, and neither is any data set whose license does not allow distributing a model.
"""

import argparse
from dataclasses import asdict, replace
from pathlib import Path

import h3
import numpy as np
import pandas as pd

from nextloc_min import _modelfile
from nextloc_min.data.simulated_records import simulate_records
from nextloc_min.schema.record_schema import RecordSchema
from nextloc_min.training.config import MaskingRates
from nextloc_min.training.job import create_job
from nextloc_min.training.pipeline import parse_options, read_split, run_job

OUTPUT_PATH = Path(__file__).parents[1] / "nextloc_min" / "builtin.npz"
CREDIT = [
    "trained on excerpts of YJMob100K (Yabe et al., Scientific Data 11:397, 2024) and of the Porto "
    "Taxi Service Trajectory data (ECML PKDD 2015, UCI data set 339), and on simulated phones, "
    "check-ins and vehicles"
]
WINDOW = 192  # the longest default window of the compact preset
MASKING = MaskingRates(ids_only=0.5)  # callers of this model often pass only location ids
SECONDS_PER_DAY = 86_400
KM_PER_DEGREE = 111.2
# The user count and the day count of each simulated town.
SIMULATION_SIZES = {"checkins": (115, 240), "phones": (32, 14), "vehicles": (10, 3)}
TOWN_SEEDS = {"train": range(100, 106), "valid": [200]}


def assign_square_cells(records, north_km, east_km, cell_km, latitude):
    """`north_km` and `east_km` are distances from the equator and the prime meridian."""
    row, column = (north_km // cell_km).astype(int), (east_km // cell_km).astype(int)
    return records.assign(
        location=row.astype(str) + "_" + column.astype(str),
        lat=(row + 0.5) * cell_km / KM_PER_DEGREE,
        lon=(column + 0.5) * cell_km / KM_PER_DEGREE / np.cos(np.radians(latitude)),
    )


def read_phones(path):
    """Yield all records once for each cell size."""
    rows = pd.read_csv(path)
    # The data set conceals its dates and its origin, so both are arbitrary here.
    times = (19_000 + rows.d) * SECONDS_PER_DAY + 1800 * rows.t
    records = pd.DataFrame({"user": rows.uid, "time": times})
    north_km, east_km = 0.5 * (rows.y - 1), 0.5 * (rows.x - 1)
    for cell_km in (0.5, 2, 3):
        yield assign_square_cells(records, north_km, east_km, cell_km, 0)


def read_taxis(path):
    """Yield half of the trips in 250 m cells, and the other half in H3 cells."""
    rows = pd.read_csv(path)
    is_even, latitude = rows.user % 2 == 0, rows.lat.median()
    east_km = rows.lon * KM_PER_DEGREE * np.cos(np.radians(latitude))
    yield assign_square_cells(rows, rows.lat * KM_PER_DEGREE, east_km, 0.25, latitude)[is_even]
    rows = rows[~is_even]
    cells = [h3.latlng_to_cell(*fix, 9) for fix in zip(rows.lat, rows.lon, strict=True)]
    lat, lon = np.array([h3.cell_to_latlng(cell) for cell in cells]).T
    yield rows.assign(location=cells, lat=lat, lon=lon)


def simulate_towns(split_name):
    for index, (kind, (user_count, day_count)) in enumerate(SIMULATION_SIZES.items()):
        for seed in TOWN_SEEDS[split_name]:
            columns = asdict(simulate_records(kind, user_count, day_count, 10 * seed + index))
            lat, lon = columns.pop("positions")[columns["location"]].T
            yield pd.DataFrame(columns).assign(lat=lat, lon=lon)


def augment_records(records, rng):
    """Keep each user's records complete, subsampled at random, or reduced to their moves.

    Each user gets one variant, because training would exclude a second one as a duplicate.
    """
    records = records.sort_values(["user", "time"], kind="stable")
    user_codes, users = pd.factorize(records.user)
    variants = rng.choice(["complete", "sampled", "moves"], len(users), p=[0.76, 0.12, 0.12])
    variants = variants[user_codes]
    is_sampled = rng.random(len(records)) < rng.uniform(0.25, 0.6, len(users))[user_codes]
    is_move = (records.location != records.location.shift()) | (
        records.user != records.user.shift()
    )
    # A random time offset per user prevents the model from learning a time zone or a weekend.
    offsets = rng.integers(7 * SECONDS_PER_DAY, size=len(users))[user_codes]
    is_kept = np.select([variants == "sampled", variants == "moves"], [is_sampled, is_move], True)
    return records.assign(time=records.time + offsets)[is_kept]


def build_frame(data_directory, split_name, rng):
    sources = [
        *read_phones(Path(data_directory, "phones", f"{split_name}.csv")),
        *read_taxis(Path(data_directory, "taxis", f"{split_name}.csv")),
        *simulate_towns(split_name),
    ]
    frames = []
    for index, source in enumerate(sources):
        records = augment_records(source, rng)[["user", "time", "location", "lat", "lon"]]
        prefix = f"{split_name}{index}_"
        unique_ids = {name: prefix + records[name].astype(str) for name in ("user", "location")}
        frames.append(records.assign(**unique_ids))
    return pd.concat(frames, ignore_index=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", metavar="DATA_DIR")
    parser.add_argument("--iterations", type=int, default=8000, metavar="N")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    data, valid = (build_frame(args.data_directory, name, rng) for name in ("train", "valid"))
    print(f"{len(data):,} records for training and {len(valid):,} for validation", flush=True)
    options, read_options = parse_options(
        {"max_locations": 0, "window": WINDOW, "iterations": args.iterations}
    )
    job = create_job(read_split(data, valid, options, read_options), options)
    print(run_job(replace(job, plan=replace(job.plan, masking=MASKING)), OUTPUT_PATH).report)
    model_data = _modelfile.read_model(OUTPUT_PATH)
    # The accuracies and the record schema do not apply to a caller's data.
    model_data.header.update(validation={}, conventions=asdict(RecordSchema()), notes=CREDIT)
    _modelfile.write_model(OUTPUT_PATH, model_data)


if __name__ == "__main__":
    main()
