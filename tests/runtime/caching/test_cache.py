"""The cache under hard use. Whatever happens to its folder, an entry is right or is built again."""

import multiprocessing
import os
import pickle
import resource
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import diskcache
import numpy as np
import pytest

import polysched as ps
from polysched.runtime.caching import cache, privacy
from polysched.runtime.caching.cache import cached

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYSCHED_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def code(number, size=100_000):
    """By default, large enough for a file of its own."""
    return np.random.default_rng(number).bytes(size)


def fetched(number, size=100_000):
    """Whether it was there. Either way it is right."""
    built = []
    assert cached((number, size), lambda: built.append(1) or code(number, size)) == code(number, size)
    return not built


def in_processes(*functions):
    processes = [FORK.Process(target=function) for function in functions]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


@pytest.mark.parametrize(
    "victim", [(diskcache.Disk, "_write"), (diskcache.Cache, "_cull")], ids=["file", "transaction"]
)
def test_a_killed_writer_leaves_no_entry_and_no_lock(victim):
    def killed(self, path, *_, **options):
        if isinstance(path, str):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_bytes(code(2)[:500])
        os.kill(os.getpid(), signal.SIGKILL)

    def write():
        fetched(1)
        setattr(*victim, killed)
        fetched(2)

    assert in_processes(write) == [-signal.SIGKILL]
    assert [fetched(1), fetched(2), fetched(2)] == [True, False, True]


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:99] + bytes(9) + data[108:], None])
def test_a_damaged_or_missing_file_is_built_again(folder, damage):
    fetched(1)
    (path,) = folder.rglob("*.val")
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert [fetched(1), fetched(1)] == [False, True]


def test_a_whole_entry_under_another_key_is_not_taken(folder):
    fetched(1), fetched(2)
    first, second = folder.rglob("*.val")
    data = first.read_bytes(), second.read_bytes()
    first.write_bytes(data[1]), second.write_bytes(data[0])
    assert [fetched(1), fetched(2)] == [False, False]


def test_a_damaged_index_is_named_once(folder, caplog):
    folder.mkdir()
    (folder / "cache.db").write_bytes(code(0))
    assert [fetched(1), fetched(1)] == [False, False]
    assert len(caplog.messages) == 1 and f"{folder} cannot be used" in caplog.text


@pytest.mark.parametrize(("old", "new"), [(b"recently-stored", b"recently-stared"), (b"disk_min", b"disk_man")])
def test_damage_to_the_settings_in_the_index_is_survived(folder, caplog, old, new):
    with diskcache.Cache(folder):
        pass
    (folder / "cache.db").write_bytes((folder / "cache.db").read_bytes().replace(old, new))
    assert not fetched(1) and "cannot be used" in caplog.text


def test_a_full_disk_loses_only_the_new_entry(folder, caplog):
    def fill():
        fetched(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, resource.RLIM_INFINITY))
        assert [fetched(2, 10**6), fetched(2, 10**6), fetched(1)] == [False, False, True]
        assert "cannot be used" in caplog.text

    assert in_processes(fill) == [0]
    assert [fetched(1), fetched(2, 10**6), fetched(2, 10**6)] == [True, False, True]


def test_a_read_only_folder_is_named(monkeypatch, caplog):
    def read():
        if not os.getuid():
            os.setuid(65534)  # Nothing is read-only to root.
        assert not fetched(1) and "cannot be used" in caplog.text

    with tempfile.TemporaryDirectory() as folder:
        code(0), os.chmod(folder, 0o555)
        monkeypatch.setenv("POLYSCHED_CACHE_DIR", folder)
        assert in_processes(read) == [0]
        assert not os.listdir(folder)


def test_kernels_run_without_a_cache(folder, caplog):
    folder.write_text("a file is in the way")
    x = np.arange(7, dtype=np.float32)
    np.testing.assert_array_equal(ps.jit(lambda x: x * 8117, target="sim")(x), x * 8117)
    assert "set POLYSCHED_CACHE_DIR" in caplog.text


def test_eight_processes_start_a_cache_and_overflow_it(folder, monkeypatch, caplog):
    def work():
        for number in np.random.default_rng(os.getpid()).integers(0, 24, 40).tolist():
            fetched(number, 100_000 if number % 2 else 1000)
        assert not caplog.text

    monkeypatch.setenv("POLYSCHED_CACHE_MB", "1")
    assert in_processes(*[work] * 8) == [0] * 8
    with closing(sqlite3.connect(folder / "cache.db")) as index:
        assert index.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_past_its_size_the_cache_drops_the_oldest_entries_and_no_record(folder, monkeypatch):
    monkeypatch.setenv("POLYSCHED_CACHE_MB", "2")
    (record := folder / "tuning" / "record.json").parent.mkdir(parents=True)
    record.write_text("{}")
    for number in range(40):
        fetched(number)
        assert sum(path.stat().st_size for path in folder.rglob("*.val")) <= cache.limit() == 2 << 20
    assert [fetched(39), fetched(0), record.exists()] == [True, False, True]
    monkeypatch.setenv("POLYSCHED_CACHE_MB", "1 GB")
    with pytest.raises(ps.ToolError, match="whole number of megabytes, not '1 GB'"):
        fetched(1)


HOLDER = """
import sqlite3, sys
index = sqlite3.connect(sys.argv[1], isolation_level=None)
for statement in sys.argv[2:]:
    index.execute(statement)
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def held_by_another_process(folder, *statements):
    command = [sys.executable, "-S", "-c", HOLDER, folder / "cache.db", *statements]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield


@pytest.mark.parametrize("lock", ["when open", "before opening", "against readers too"])
def test_a_locked_cache_is_waited_for_once_and_briefly(folder, lock, monkeypatch, caplog):
    fetched(0)
    if lock != "when open":
        cache.close()
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.__setitem__(0, clock[0] + seconds))
    mode = "EXCLUSIVE" if lock == "against readers too" else "NORMAL"
    with held_by_another_process(folder, f"PRAGMA locking_mode = {mode}", "BEGIN IMMEDIATE"):
        assert not any(fetched(number) for number in range(1, 20))
    assert 0 < clock[0] < 1 and len(caplog.messages) == 1 and "locked" in caplog.text
    assert [fetched(0), fetched(1), fetched(1)] == [True, False, True]


@contextmanager
def umask(value):
    before = os.umask(value)
    try:
        yield
    finally:
        os.umask(before)


def test_a_new_cache_is_private_whatever_the_umask(folder, monkeypatch, caplog):
    monkeypatch.setenv("POLYSCHED_CACHE_DIR", str(folder / "further" / "down"))
    with umask(0):
        assert [fetched(1), fetched(1)] == [False, True]
    assert {path.stat().st_mode & 0o777 for path in (folder, *folder.rglob("*"))} == {0o700, 0o600}
    assert not caplog.text


PLACES = {
    "folder": lambda folder: folder,
    "parent": lambda folder: folder.parent,
    "index": lambda folder: folder / "cache.db",
    "journal": lambda folder: folder / "cache.db-wal",
    "entry": lambda folder: next(folder.rglob("*.val")),
    "entry's folder": lambda folder: next(folder.rglob("*.val")).parent,
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("who", ["group", "all", "owner"])
def test_nothing_is_taken_from_where_another_user_can_write(folder, place, who, caplog):
    if who == "owner" and os.geteuid():
        pytest.skip("only root can give a file away")
    with umask(0o022):
        fetched(1)
        path = PLACES[place](folder)
        if who == "owner":
            os.chown(path, 65534, -1)
        else:
            path.chmod(path.stat().st_mode | (0o020 if who == "group" else 0o002))
        assert not fetched(1) and not fetched(2)
    assert len(caplog.messages) == 1 and str(path) in caplog.text


def test_a_parent_like_tmp_and_a_link_to_a_private_folder_will_do(folder, monkeypatch, caplog):
    fetched(1)
    folder.parent.chmod(0o1777)
    (link := folder.with_name("link")).symlink_to(folder)
    monkeypatch.setenv("POLYSCHED_CACHE_DIR", str(link))
    assert fetched(1) and not caplog.text


@pytest.mark.parametrize(("mask", "members", "is_used"), [(0o022, [], True), (0o002, [], True), (0o002, ["b"], False)])
def test_a_cache_that_diskcache_made_alone_serves_unless_its_group_is_shared(
    folder, mask, members, is_used, monkeypatch
):
    monkeypatch.setattr(
        privacy.pwd, "getpwuid", lambda n: privacy.pwd.struct_passwd(("a", "", n, os.getegid(), *"   "))
    )
    monkeypatch.setattr(privacy.grp, "getgrgid", lambda n: privacy.grp.struct_group(("a", "", n, members)))
    fetched(1)
    with diskcache.Cache(folder) as new:
        entries = {key: new[key] for key in new}
    with umask(mask):
        (older := folder.with_name("older")).mkdir()
        with diskcache.Cache(older) as old:
            for key, value in entries.items():
                old[key] = value
        monkeypatch.setenv("POLYSCHED_CACHE_DIR", str(older))
        assert fetched(1) == is_used


def test_nothing_in_the_index_is_unpickled(folder, monkeypatch):
    fetched(1)
    with diskcache.Cache(folder) as other:
        other[next(iter(other))] = ["a", "list"]
    monkeypatch.setattr(pickle, "load", lambda *_: pytest.fail("an entry was unpickled"))
    assert [fetched(1), fetched(1)] == [False, True]


def test_no_library_is_loaded_from_a_shared_folder(folder, caplog):
    folder.mkdir()
    folder.chmod(0o777)
    x = np.arange(7, dtype=np.float32)
    np.testing.assert_array_equal(ps.jit(lambda x: x * 8123, target="cpu")(x), x * 8123)
    assert str(folder) not in Path("/proc/self/maps").read_text() and not os.listdir(folder)
    assert len(caplog.messages) == 1 and "other users can write" in caplog.text
