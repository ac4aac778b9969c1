"""The memory that this process can still allocate."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/")

# By the controller field of /proc/self/cgroup: the mount point, the limit file, the usage file, and
# the prefix of the hierarchical counters in memory.stat.
_CGROUP_LAYOUTS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),  # cgroup v2
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def get_available_bytes() -> int:
    """Return the minimum of the host's available memory and the headroom of each cgroup limit.

    The page cache counts as available, and swap does not. Outside Linux, return physical memory.
    """
    try:
        available_bytes = 1024 * _read_counters(_ROOT / "proc/meminfo")["MemAvailable:"]
    except OSError, KeyError:
        available_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(min([available_bytes, *_read_cgroup_headrooms()]), 0)


def _read_counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def _read_cgroup_headrooms() -> Iterator[int]:
    try:
        lines = (_ROOT / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, cgroup_path = line.split(":", 2)
        if controllers not in _CGROUP_LAYOUTS:
            continue
        mount_point, limit_name, usage_name, prefix = _CGROUP_LAYOUTS[controllers]
        # Ancestors' limits apply too, and a container may see its own cgroup as the root.
        cgroup = Path(cgroup_path.lstrip("/"))
        for directory in (_ROOT / mount_point / path for path in (cgroup, *cgroup.parents)):
            with suppress(OSError, ValueError):  # the cgroup is not visible, or its limit is "max"
                limit = int((directory / limit_name).read_text())
                usage = int((directory / usage_name).read_text())
                counters = _read_counters(directory / "memory.stat")
                cache_names = (f"{prefix}active_file", f"{prefix}inactive_file")
                yield limit - usage + sum(counters.get(name, 0) for name in cache_names)
