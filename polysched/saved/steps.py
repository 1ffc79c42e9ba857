"""Steps as JSON, with the device and the numerics that they were chosen for."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, fields
from typing import Any

from polysched.errors import ArgumentError
from polysched.model.device import FIGURES, USUAL, Device
from polysched.model.numerics import DEFAULT, Numerics
from polysched.passes.step import Step

FORMAT, VERSION = "polysched steps", 1


class Steps(tuple[Step, ...]):
    """The steps of a schedule in order, as a tuple that also knows the `device` and the `numerics`."""

    device: Device
    numerics: Numerics

    def __new__(cls, steps: Iterable[Step] = (), device: Device | None = None, numerics: Numerics = DEFAULT) -> Steps:
        self = super().__new__(cls, steps)
        self.device, self.numerics = device or Device(), numerics
        return self

    def to_json(self) -> str:
        """Text for `Program.replay`. Later releases keep reading it."""
        rows = [{"name": step.name, "args": step.args, "options": step.options} for step in self]
        device = self.device.limits() | self.device.unusual_figures()
        head = {"format": FORMAT, "version": VERSION, "device": device, **self.numerics.changes()}
        return json.dumps(head | {"steps": rows}, indent=1)

    @staticmethod
    def from_json(text: str | bytes) -> Steps:
        """Raises `ArgumentError` if the text is damaged, or is from a later release."""
        if not isinstance(text, str | bytes):
            raise ArgumentError(f"saved steps are text or bytes, not {type(text).__name__}")
        try:
            saved = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"the saved steps are not valid JSON: {error}") from None
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise ArgumentError(f'this is not a file of saved steps: it lacks "format": "{FORMAT}"')
        version = saved.get("version")
        if type(version) is not int or version < 1:
            raise ArgumentError(f"the saved steps have no valid version: found {version!r}")
        if version > VERSION:
            raise ArgumentError(f"the saved steps have version {version}, newer than {VERSION}: upgrade polysched")
        saved.pop("tuning", None)  # A tuning record is saved steps with this field beside them.
        numerics = {name: saved.pop(name, usual) for name, usual in asdict(DEFAULT).items()}
        check_fields(numerics, dict.fromkeys(numerics, bool), "the saved steps")
        check_fields(saved, {"format": str, "version": int, "device": dict, "steps": list}, "the saved steps")
        limits: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in saved["device"].items()
        }
        limits = dict.fromkeys(FIGURES, USUAL) | limits
        check_fields(limits, {item.name: type(item.default) for item in fields(Device)}, "the saved device")
        for number, row in enumerate(saved["steps"], 1):
            check_fields(row, {"name": str, "args": list, "options": dict}, f"saved step {number}")
        steps = (Step(row["name"], *row["args"], **row["options"]) for row in saved["steps"])
        return Steps(steps, Device(**limits), Numerics(**numerics))


def check_fields(record: Any, kinds: dict[str, type], what: str) -> None:
    if not isinstance(record, dict):
        raise ArgumentError(f"{what} must be an object, not {type(record).__name__}")
    if unknown := record.keys() - kinds.keys():
        raise ArgumentError(f"{what}: unknown field {min(unknown)!r}")
    for name, kind in kinds.items():
        if not isinstance(record.get(name), kind):
            found = "has the wrong type" if name in record else "is missing"
            raise ArgumentError(f"{what}: the field {name!r} {found}")
