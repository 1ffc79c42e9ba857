"""Reading the processor's caches and a container's quota, from files laid out as Linux has them."""

import pytest

from polysched.process import machine


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n".replace("@", str(folder)))


VERSION_2 = "30 24 0:26 / @/groups rw,nosuid shared:4 - cgroup2 cgroup2 rw"
VERSION_1 = "41 33 0:35 /docker/abc @/groups ro master:9 - cgroup cgroup rw,cpu,cpuacct"


@pytest.mark.parametrize(
    "files, cores",
    [
        ({}, None),
        ({"cgroup": "0::/", "mountinfo": VERSION_2, "groups/cpu.max": "max 100000"}, None),
        ({"cgroup": "0::/", "mountinfo": VERSION_2, "groups/cpu.max": "150000 100000"}, 2),
        (
            {"cgroup": "0::/a/b", "mountinfo": VERSION_2, "groups/a/cpu.max": "30 10", "groups/a/b/cpu.max": "80 10"},
            3,
        ),
        (
            {
                "cgroup": "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc",
                "mountinfo": VERSION_1,
                "groups/cpu.cfs_quota_us": 50000,
                "groups/cpu.cfs_period_us": 100000,
            },
            1,
        ),
        (
            {"cgroup": "4:cpu:/", "mountinfo": VERSION_1, "groups/cpu.cfs_quota_us": -1, "groups/cpu.cfs_period_us": 9},
            None,
        ),
    ],
)
def test_the_quota_is_the_least_of_a_group_and_those_above(tmp_path, files, cores):
    write(tmp_path, files)
    assert machine.quota_cores(tmp_path) == cores


def test_caches_for_data_come_in_the_order_of_their_levels(tmp_path):
    caches = [("Unified", 3, "32768K"), ("Instruction", 1, "32K"), ("Data", 1, "48K"), ("Unified", 2, "1024K")]
    for n, facts in enumerate(caches):
        write(tmp_path / f"index{n}", dict(zip(("type", "level", "size"), facts, strict=True)))
    write(tmp_path / "index4", {"type": "Unified", "level": 4})
    assert machine.cache_bytes(tmp_path) == [48 << 10, 1 << 20, 32 << 20]


@pytest.mark.parametrize("given, threads", [("3", 3), (" 4,2", 4), ("", None), ("0", None), ("many", None)])
def test_the_number_of_threads_is_read_as_openmp_reads_it(monkeypatch, given, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", given)
    assert machine.wanted_threads() == threads
