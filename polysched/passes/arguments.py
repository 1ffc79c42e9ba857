"""Checks of the arguments that several steps share. Steps also come from files, so no type can be taken on trust."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.state import State
from polysched.model.tree import Loop, chain
from polysched.polyhedra.names import fresh

# Factors and offsets end up as constants in 64-bit index arithmetic.
LARGEST = 2**31


def whole(value: object, what: str, least: int = -LARGEST) -> int:
    if type(value) is not int or not least <= value <= LARGEST:
        raise ArgumentError(f"{what} must be an integer from {least} to {LARGEST}, not {value!r}", argument=what)
    return value


def flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{what} must be True or False, not {value!r}", argument=what)
    return value


def names(values: object, what: str, least: int = 1) -> list[str]:
    """At least `least` different names."""
    if not isinstance(values, list | tuple) or not all(isinstance(value, str) and value for value in values):
        raise ArgumentError(f"{what} must be names, not {values!r}", argument=what)
    if len(values) < least or len(set(values)) < len(values):
        raise ArgumentError(f"{what} must be at least {least} names, none repeated, not {list(values)}", argument=what)
    return list(values)


def by_loop(state: State, values: object, what: str) -> Mapping[str, Any]:
    if not isinstance(values, dict) or not values:
        raise ArgumentError(f"expected a dict from loop names to {what}, not {values!r}")
    for name in values:
        state.loop(name)
    return values


def new_name(state: State, given: object, default: str, freed: Iterable[str] = ()) -> str:
    """The name for a new loop: `given`, which must be free, or else `default` made unique."""
    taken = state.loops.keys() - freed
    if given is None:
        return fresh(default, taken)
    (name,) = names([given], "a loop's name")
    if name in taken:
        raise ArgumentError(f"there already is a loop {name!r}")
    return name


def perfect_nest(state: State, loop_names: Sequence[object], least: int = 2) -> list[Loop]:
    """The named loops, each directly inside the one before, and none of them bound."""
    loops = [state.loop(name) for name in names(loop_names, "the loops", least)]
    if chain(loops[0])[: len(loops)] != loops:
        raise IllegalSchedule("needs each loop directly inside the one before, with nothing beside or between them")
    for loop in loops:
        if not loop.is_serial:
            raise IllegalSchedule(f"needs plain loops, but {loop.name} is {role(loop)}")
    return loops


def check_unbound(top: Loop) -> None:
    if not all(loop.is_serial for loop in top.contents.loops.values()):
        raise IllegalSchedule(f"needs a nest with no bound loop, unlike {top.name}")


def role(loop: Loop) -> str:
    return f"bound to {loop.binding}" if loop.binding else "a vector" if loop.vector else "serial"
