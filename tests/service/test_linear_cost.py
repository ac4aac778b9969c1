"""Lines of the maximum length. Quadratic parsing would take hours, and exceed the timeout."""

import json
import subprocess
import sys
from itertools import islice, product

TIMEOUT_SECONDS = 120
LENGTH = 1_000_000


def test_track_replies_to_lines_of_the_maximum_length():
    suffixes = islice(product(" !#$%&()*+-./:<=>?@^_~", repeat=4), 70_000)
    lines = [
        "a,1." + "1" * LENGTH + "x,5",
        "a," + "1" * LENGTH + "x,5",
        "a,1,2024-05-01 " + "1" * LENGTH + "x",
        "a,1,1" + " " * LENGTH + "x",
        "user,location" + "," * LENGTH,
        json.dumps({"stats": True} | {"x" + "".join(suffix): 0 for suffix in suffixes}),
    ]
    result = subprocess.run(
        [sys.executable, "-m", "nextloc_min", "track"],
        input="\n".join(lines),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert [list(json.loads(line)) for line in result.stdout.splitlines()] == [["error"]] * 6
