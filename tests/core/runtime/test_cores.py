import os

import pytest

from batchproof.bundle.folder import open_bundle
from batchproof.runtime import cores
from batchproof.runtime.engine import Engine

VERSION_1 = "5:cpuset:/\n4:cpu,cpuacct:/docker/3fa8\n0::/\n"


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A process on a node of 64 cores, with these control groups and these files in them."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)

    def enter(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return enter


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "25000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/pod/c\n", {"pod/cpu.max": "250000 100000\n", "pod/c/cpu.max": "max 100000\n"}, 3),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "50000\n"}, 4),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_containers_cpu_limit_counts_and_not_its_node(container, membership, files, expected):
    container(membership, files)
    assert cores.usable_cores() == expected


def test_a_model_and_the_libraries_keep_to_the_limit(container, ready, monkeypatch):
    container("0::/\n", {"cpu.max": "300000 100000\n"})
    monkeypatch.setattr(os, "environ", {})
    cores.limit_library_threads()
    assert os.environ == {"OMP_NUM_THREADS": "3"}
    assert Engine(open_bundle(ready), device="cpu").threads == 3
