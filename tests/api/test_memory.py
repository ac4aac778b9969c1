import os

import pytest

from nextloc_min import _memory

HOST_FILES = {"proc/meminfo": "MemTotal: 64 kB\nMemAvailable: 8 kB\nHugePages_Total: 0\n"}


def create_v1_files(cgroup, limit):
    return {
        f"sys/fs/cgroup/memory/{cgroup}/memory.limit_in_bytes": limit,
        f"sys/fs/cgroup/memory/{cgroup}/memory.usage_in_bytes": 900,
        f"sys/fs/cgroup/memory/{cgroup}/memory.stat": "active_file 1\ntotal_active_file 300\n",
    }


def create_v2_files(cgroup, limit):
    return {
        f"sys/fs/cgroup/{cgroup}/memory.max": limit,
        f"sys/fs/cgroup/{cgroup}/memory.current": 900,
        f"sys/fs/cgroup/{cgroup}/memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n",
    }


@pytest.mark.parametrize(
    ("cgroups", "files", "expected_bytes"),
    [
        ("0::/", {}, 8192),
        ("0::/", create_v2_files("", "max"), 8192),
        ("0::/", create_v2_files("", 1000), 400),
        ("0::/", create_v2_files("", 500), 0),
        ("0::/pod/job", create_v2_files("pod/job", "max") | create_v2_files("pod", 2000), 1400),
        ("4:memory:/job\n1:cpu:/\n0::/", create_v1_files("job", 1000), 400),
        ("4:memory:/docker/abc", create_v1_files("", 1000), 400),
        ("4:memory:/", create_v1_files("", 2**63 - 4096), 8192),
    ],
)
def test_available_bytes_is_the_minimum_headroom(
    tmp_path, monkeypatch, cgroups, files, expected_bytes
):
    for name, text in (HOST_FILES | files | {"proc/self/cgroup": cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(_memory, "_ROOT", tmp_path)
    assert _memory.get_available_bytes() == expected_bytes


def test_available_bytes_is_physical_memory_without_proc(tmp_path, monkeypatch):
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert 0 < _memory.get_available_bytes() <= total
    monkeypatch.setattr(_memory, "_ROOT", tmp_path)
    assert _memory.get_available_bytes() == total
