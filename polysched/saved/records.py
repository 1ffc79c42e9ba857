"""What tuning has found, on disk: saved steps with one more field, in a file for each program, call and device."""

from __future__ import annotations

import fcntl
import hashlib
import json
import logging
import math
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from polysched.arguments.buffers import describe
from polysched.errors import ArgumentError
from polysched.isl_tree.export import tree_text
from polysched.model.device import Device
from polysched.model.dtypes import NAMES
from polysched.model.expressions import Expression, Reported, postorder, rewrite
from polysched.model.numerics import Numerics
from polysched.model.signature import ArrayParameter, SizeParameter
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.polyhedra.context import locked
from polysched.runtime.caching import cache
from polysched.runtime.caching.privacy import make_folder
from polysched.runtime.caching.store import attempts
from polysched.saved.steps import Steps, check_fields

_MOST_BYTES = 1 << 24
# What a record holds under "tuning".
_FIELDS = {
    "program": str, "target": str, "symbols": dict, "seconds": float, "choices": dict, "reasons": list, "notes": list,
}  # fmt: skip


@dataclass(frozen=True)
class Record:
    """`program` is a `fingerprint`, and `symbols` the specifications of its arguments that have symbolic sizes.

    `choices` led `auto` to the `steps`, for which it gave `reasons`.
    """

    steps: Steps
    program: str
    target: str
    symbols: dict[str, str]
    seconds: float
    choices: dict[str, int]
    reasons: list[str]
    notes: list[str]

    def to_json(self) -> str:
        tuning = {name: getattr(self, name) for name in _FIELDS}
        return json.dumps(json.loads(self.steps.to_json()) | {"tuning": tuning}, indent=1) + "\n"

    @staticmethod
    def from_json(data: bytes) -> Record:
        """Raises `ArgumentError` if it is damaged, or is from a later release."""
        steps, found = Steps.from_json(data), json.loads(data).get("tuning")
        check_fields(found, _FIELDS, "tuning")
        texts = [*found["symbols"].values(), *found["reasons"], *found["notes"]]
        positions = all(type(n) is int and n >= 0 for n in found["choices"].values())
        if not (positions and all(isinstance(text, str) for text in texts) and 0 <= found["seconds"] < math.inf):
            raise ArgumentError("tuning: a choice, a text or the time is not valid")
        return Record(steps, **found)


class RecordStore:
    """The records for calls like one, to programs of one name. They are found without tracing."""

    def __init__(self, name: str, values: Iterable[object], target: str, device: Device, numerics: Numerics) -> None:
        options = [numerics.reassociate, *(["fastmath"] if numerics.fastmath else [])]
        layouts, title = [_layout(value) for value in values], re.sub(r"[^A-Za-z0-9_]", "", name)[:40] or "program"
        # Steps that do without `wgmma` serve a device that may use it. Records go under the first name.
        cards = [device, *[replace(device, tensor_cores="mma")] * (device.tensor_cores == "wgmma")]
        self._limits = [card.limits() for card in cards]
        self._stems = [f"{title}-{target}-{_digest([name, layouts, target, one, *options])}" for one in self._limits]
        self._folder, self._device, self._numerics = folder(), device, numerics

    def records(self) -> list[Record]:
        """The fastest first."""
        paths = (path for stem in self._stems for path in sorted(self._folder.glob(f"{stem}-*.json")))
        return sorted(filter(None, map(self._read, paths)), key=lambda record: record.seconds)

    def get(self, program: str) -> Record | None:
        return next(filter(None, map(self._read, self._paths(program))), None)

    def put(self, record: Record, replacing: Record | None) -> None:
        """Store `record`, unless a faster one has come since `replacing` was read. A reader sees all of it or none."""
        path = self._paths(record.program)[0]
        make_folder(self._folder)
        with _locked_if_possible(self._folder / ".lock"):
            stored = self._read(path, quietly=True)
            if stored is None or stored == replacing or record.seconds < stored.seconds:
                _write_whole(path, record.to_json())

    def _paths(self, program: str) -> list[Path]:
        return [self._folder / f"{stem}-{program}.json" for stem in self._stems]

    def _read(self, path: Path, quietly: bool = False) -> Record | None:
        try:
            if path.stat().st_size > _MOST_BYTES:
                raise ArgumentError(f"it has more than {_MOST_BYTES} bytes")
            record = Record.from_json(path.read_bytes())
            if record.steps.device.limits() not in self._limits:
                raise ArgumentError("its steps are for another device than its name says")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ArgumentError) as error:
            if not quietly:
                self._complain(path, error)
            return None
        # The file's name stands for the numerics, which the first release did not repeat in its text.
        return replace(record, steps=Steps(record.steps, self._device, self._numerics))

    def reject(self, record: Record, error: Exception) -> None:
        paths = self._paths(record.program)
        self._complain(next(filter(Path.exists, paths), paths[0]), error)

    def _complain(self, path: Path, error: Exception) -> None:
        message = "polysched: the tuning record %s is not used (%s). Tune again, or delete it."
        logging.getLogger("polysched").warning(message, path, error)


def folder() -> Path:
    return Path(os.environ.get("POLYSCHED_TUNING_DIR") or cache.folder() / "tuning").absolute()


@locked
def fingerprint(state: State) -> str:
    """The same in any process, wherever the function's text has moved. No result rests on it: steps are verified."""
    bodies = [statement.body for statement in state.statements.values()]
    roots = [root for body in bodies if isinstance(body, Assign) for root in (body.target, body.value)]
    # A check that only reports has no bearing on the schedule, and its message has a line number.
    nodes = postorder(rewrite(root, lambda node: node.value if isinstance(node, Reported) else node) for root in roots)
    numbers = {node: n for n, node in enumerate(nodes)}

    def spelled(value: object) -> object:
        if isinstance(value, tuple):
            return [*map(spelled, value)]
        return numbers[value] if isinstance(value, Expression) else str(value)

    graph = [spelled(tuple(vars(node).values())) for node in nodes]
    code = [getattr(body, "code", None) for body in bodies]
    return _digest([tree_text(state), [*map(repr, state.arrays.values())], graph, code])


def symbols(state: State) -> dict[str, str]:
    """What `trace` takes in place of examples, to give this program's sizes their names."""
    found = {}
    for parameter in state.signature.parameters:
        match parameter:
            case ArrayParameter(name, array) if state.arrays[array].size.variables:
                shape = ", ".join(map(str, state.arrays[array].shape))
                found[name] = f"{NAMES[state.arrays[array].dtype]}[{shape}]"
            case SizeParameter(name, value) if value.variables:
                found[name] = "size" if str(value) == name else str(value)
    return found


@contextmanager
def _locked_if_possible(path: Path) -> Iterator[None]:
    """Holds the lock if it is soon to be had. Without it, the worst that happens is that a slower record stays."""
    with open(path, "a", opener=_open_unshared) as lock:
        for _ in attempts():
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would leave it held by any child that was forked meanwhile.


def _write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f".draft-{secrets.token_hex(8)}")
    try:
        with open(draft, "x", encoding="utf-8", opener=_open_unshared) as file:
            file.write(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _open_unshared(path: str, flags: int) -> int:
    """A new file is open to no more writers than its folder is."""
    return os.open(path, flags | os.O_NOFOLLOW, os.stat(os.path.dirname(path)).st_mode & 0o666 | 0o644)


def _layout(value: object) -> object:
    if buffer := describe(value):
        return buffer.dtype.name, buffer.shape, buffer.strides, buffer.misalignment
    return value if type(value) in (int, bool) else None


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
