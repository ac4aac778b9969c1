"""Writes input files to the current directory, and reads them with the reader."""

import gzip
from pathlib import Path

from nextloc_min.data.reader import ReadOptions, read

RECORDS = """user,time,location
1,2017-07-28 14:00,7
1,2017-07-28 15:00,0
2,2017-07-28 09:00,9
2,2017-07-28 10:30,7
"""


def write_file(content, name="data.csv"):
    data = content.encode() if isinstance(content, str) else content
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return name


def decode_paths(paths):
    """Return each path as a list of location ids."""
    spans = zip(paths.begin, paths.end, strict=True)
    return [paths.dataset.ids[paths.dataset.steps[begin:end]].tolist() for begin, end in spans]


def read_texts(*texts, detailed=False, **options):
    """Write the files 0.csv, 1.csv, ..., and return the reader's paths and summary."""
    files = [write_file(text, f"{index}.csv") for index, text in enumerate(texts)]
    return read(files, ReadOptions(**options), detailed=detailed)


def parse_paths(content, name="data.csv", rule=None, **options):
    return decode_paths(read(write_file(content, name), ReadOptions(**options), rule)[0])


def pad_day(*locations):
    """Repeat the last location to fill 24 hours."""
    return [*locations, *[locations[-1]] * (24 - len(locations))]


def format_changchun(*days):
    header = ",".join(["n", *(f"h{hour:02}" for hour in range(1, 25))])
    return "\n".join([header, *(",".join(map(str, ["9.9173e+05", *day])) for day in days)]) + "\n"
