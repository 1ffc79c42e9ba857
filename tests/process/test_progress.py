"""A long compilation says what it is doing. The tests set how long that is, and time nothing."""

import logging
import threading

import numpy as np
import pytest

import polysched as ps
from polysched.process.progress import doing


def doubled(x):
    return x * 2 + 31337


def test_each_stage_of_a_long_compilation_logs_a_line(monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("POLYSCHED_PROGRESS_SECONDS", "0")
    monkeypatch.setenv("POLYSCHED_CACHE_DIR", str(tmp_path))
    ps.jit(doubled, target="cpu")(np.ones(3))
    stages = [message.partition("; now ")[2] for message in caplog.messages]
    assert stages == ["tracing", "choosing a schedule", "generating the code", "running the compiler"]
    assert caplog.messages[0].startswith("polysched: compiling doubled has taken ")


def test_a_stage_that_gets_long_is_reported_while_it_runs(monkeypatch):
    monkeypatch.setenv("POLYSCHED_PROGRESS_SECONDS", "0.01")
    logged, logger = threading.Event(), logging.getLogger("polysched.progress")
    monkeypatch.setattr(logger, "filters", [lambda _: logged.set()])
    with doing("tracing", "slow"):
        assert logged.wait(60)


def test_a_short_compilation_says_nothing_and_leaves_no_thread(monkeypatch, caplog):
    monkeypatch.setenv("POLYSCHED_PROGRESS_SECONDS", "3600")
    threads = threading.enumerate()
    ps.trace(doubled, "f32[8]").auto("cpu")
    with pytest.raises(ps.Unsupported):
        ps.trace(lambda x: open(x), "f32[8]")  # noqa: SIM115
    assert not caplog.messages and threading.enumerate() == threads


def test_a_patience_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("POLYSCHED_PROGRESS_SECONDS", "soon")
    with pytest.raises(ps.ToolError, match="POLYSCHED_PROGRESS_SECONDS must be a number"):
        ps.trace(doubled, "f32[8]")
