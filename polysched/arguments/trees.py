"""Trees: containers of arrays and numbers, which a program takes and gives as a flat list of leaves.

    {"w": W, "layers": [(b, 0.5)], "axes": (0, 1)}    ->    W, b, 0.5, (0, 1)    and a `Structure` to put them back

A container with no array and no float in it, like those axes, is one leaf, and so a constant of the program.
An empty list or dict is there to be filled, so it is a tree.
"""

import dataclasses
import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from polysched.arguments.buffers import is_array
from polysched.errors import ArgumentError
from polysched.model.dtypes import NAMES
from polysched.model.signature import LIST, TUPLE, Container, Structure

# Longer runs of numbers are tables, and not settings. Each leaf would be a parameter of the kernels.
_MOST_IN_SEQUENCE, _MOST_IN_RECORD = 16, 128

Test = Callable[[object], bool]


@lru_cache(1024)
def family(kind: type) -> type | None:
    """tuple, list or dict for a container that has items, object for one that has attributes, and else None."""
    if hasattr(kind, "__cuda_array_interface__") or hasattr(kind, "__dlpack__"):
        return None
    if str(kind.__module__).startswith("polysched."):  # Tracers are dataclasses too.
        return None
    if kind in (tuple, list):
        return kind
    if issubclass(kind, tuple):
        return tuple if hasattr(kind, "_fields") else None
    if issubclass(kind, dict):
        return None if getattr(kind, "__slots__", ()) else dict
    is_record = dataclasses.is_dataclass(kind) and kind.__new__ is object.__new__
    return object if is_record or kind is SimpleNamespace else None


def opened(value: Any) -> tuple[Container, list[Any]] | None:
    """The container that `value` is, and its items. None for anything else."""
    kind: Any = type(value)
    if kind is tuple or kind is list:
        return TUPLE if kind is tuple else LIST, list(value)
    if (base := family(kind)) is None:
        return None
    if base is object:
        fields = _attributes(value)
        return None if "__cuda_array_interface__" in fields else (Container(kind, tuple(fields)), [*fields.values()])
    if kind.__dictoffset__ and vars(value):
        return None  # It has more than its items.
    if base is tuple:
        return Container(kind, kind._fields), list(tuple.__iter__(value))
    entries = dict(OrderedDict.items(value) if isinstance(value, OrderedDict) else dict.items(value))
    factory = value.default_factory if isinstance(value, defaultdict) else None
    return Container(kind, tuple(entries), tuple(map(type, entries)), factory), [*entries.values()]


def _attributes(value: Any) -> dict[str, Any]:
    stored = dict(getattr(value, "__dict__", ()))
    if hasattr(value, "__slots__"):
        stored |= {
            each.name: getattr(value, each.name) for each in dataclasses.fields(value) if hasattr(value, each.name)
        }
    return stored


def built(container: Container, items: Iterable[Any]) -> Any:
    """The inverse of `opened`. It runs no constructor of the user's, which would do its work a second time."""
    kind: Any = container.kind
    if kind is list:
        return list(items)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items)
    if kind is dict:
        return dict(zip(container.keys, items, strict=True))
    base: Any = next(
        each for each in (OrderedDict, defaultdict, dict, SimpleNamespace, object) if issubclass(kind, each)
    )
    made = base.__new__(kind)
    store: Any = base.__setitem__ if issubclass(kind, dict) else object.__setattr__
    for key, item in zip(container.keys, items, strict=True):
        store(made, key, item)
    if base is defaultdict:
        made.default_factory = container.factory
    return made


def is_data(value: object) -> bool:
    """Whether a program is given it at each call."""
    return isinstance(value, float | complex | np.number | np.bool_) or is_array(value)


def flatten(value: object, leaves: list[Any], counts: Test = is_data) -> Structure | None:
    """Add those of `value` to `leaves`. It is its own leaf, with no structure, unless it holds one that `counts`."""
    return _flatten(value, leaves, counts, ())


def _flatten(value: object, leaves: list[Any], counts: Test, enclosing: tuple[int, ...]) -> Structure | None:
    start = len(leaves)
    if (found := opened(value)) is not None and id(value) not in enclosing:
        container, items = found
        inside = (*enclosing, id(value))
        children = tuple([_flatten(item, leaves, counts, inside) for item in items])
        if _is_worth_opening(structure := Structure(container, children), leaves[start:], counts):
            return structure
        del leaves[start:]
    leaves.append(value)
    return None


def _is_worth_opening(structure: Structure, leaves: list[Any], counts: Test) -> bool:
    container = structure.container
    kind: Any = container.kind
    if family(kind) is object and any(map(_is_unfit, leaves)):
        return False  # The function may not need that attribute, and reads the others as it does any object's.
    if len(leaves) <= (_MOST_IN_RECORD if container.keys else _MOST_IN_SEQUENCE):
        return any(map(counts, leaves)) or (counts is not is_array and _has_room(structure))
    return any(counts(leaf) and not isinstance(leaf, float | complex | np.generic) for leaf in leaves)


def _has_room(structure: Structure) -> bool:
    """Whether it is or holds an empty list or dict."""
    container, children = structure
    kind: Any = container.kind
    return any(map(_has_room, filter(None, children))) if children else family(kind) in (list, dict)


def _is_unfit(leaf: object) -> bool:
    is_numpys = isinstance(leaf, np.ndarray | np.generic) and not isinstance(leaf, np.str_)
    return is_numpys and (leaf.dtype not in NAMES or hasattr(leaf, "mask"))  # type: ignore[attr-defined]


def unflatten(structure: Structure | None, leaves: Iterator[Any]) -> Any:
    """The inverse of `flatten`. It takes as many of the `leaves` as it needs."""
    if structure is None:
        return next(leaves)
    return built(structure.container, [unflatten(child, leaves) for child in structure.children])


def parts_of(trees: Iterable[tuple[str, Structure | None]], arguments: Iterable[Any]) -> list[Any]:
    """The containers and the leaves of arguments that have these structures. A container comes before its items."""

    def parts(structure: Structure | None, value: Any) -> Iterator[Any]:
        yield value
        if structure is not None and (found := opened(value)) is not None:
            for child, item in zip(structure.children, found[1], strict=True):
                yield from parts(child, item)

    return [part for (_, structure), value in zip(trees, arguments, strict=False) for part in parts(structure, value)]


def entries(value: Any) -> dict[Any, Any] | None:
    """What a list, a dict or an instance holds, by position, key or name. None for what cannot be changed so."""
    if type(value) is list:
        return dict(enumerate(value))
    if (found := opened(value)) is not None:
        return None if isinstance(value, tuple) else dict(zip(found[0].keys, found[1], strict=True))
    kind: Any = type(value)
    is_instance = kind.__new__ is object.__new__ and not hasattr(value, "__slots__")
    return dict(vars(value)) if is_instance and hasattr(value, "__dict__") else None


def refill(container: Any, new: dict[Any, Any]) -> None:
    """Give it these `entries`, and no others. No code of the user's runs."""
    if type(container) is list:
        container[:] = new.values()
    elif isinstance(container, dict):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        base.clear(container)
        for key, item in new.items():
            base.__setitem__(container, key, item)
    else:
        for name in (entries(container) or {}).keys() - new.keys():
            object.__delattr__(container, name)
        for name, item in new.items():
            object.__setattr__(container, name, item)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to all that is no container."""
    if (found := opened(value)) is None:
        return function(value)
    return built(found[0], [map_leaves(function, item) for item in found[1]])


def leaves_like(place: str, structure: Structure | None, value: object) -> list[Any]:
    """The leaves of the argument at `place`. Raises `ArgumentError` unless it has this structure."""
    if structure is None:
        return [value]
    container, children = structure
    found = opened(value)
    if found is None or found[0] != container or len(found[1]) != len(children):
        given = f"a value of type {type(value).__name__}" if found is None else spelled(found[0], len(found[1]))
        message = f"argument {place} is {given}, but the program is compiled for {spelled(container, len(children))}"
        raise ArgumentError(message, argument=re.split(r"[.\[]", place)[0])
    leaves = []
    for step, child, item in zip(accessors(container, len(children)), children, found[1], strict=True):
        leaves += [item] if child is None else leaves_like(place + step, child, item)
    return leaves


def spelled(container: Container, count: int) -> str:
    return f"a {container.kind.__name__} of {list(container.keys) or count}"


def accessors(container: Container, count: int) -> list[str]:
    """For each item, the Python that picks it: `[0]`, `['w']` or `.w`."""
    if container.keys and not issubclass(container.kind, dict):
        return [f".{key}" for key in container.keys]
    return [f"[{key!a}]" for key in container.keys or range(count)]


def leaf_names(name: str, structure: Structure | None) -> Iterator[str]:
    """An identifier for each leaf, such as `params_layers_0_w`. Two may be the same."""
    if structure is None:
        yield name
        return
    keys: Sequence[object] = structure.container.keys or range(len(structure.children))
    for position, (key, child) in enumerate(zip(keys, structure.children, strict=True)):
        yield from leaf_names(f"{name}_{leaf_word(key, position)}", child)


def leaf_word(key: object, position: int) -> str:
    """What stands for an item in an identifier."""
    word = re.sub(r"\W+", "_", str(key)).strip("_") if isinstance(key, str | int) else ""
    return word if word and f"_{word}".isidentifier() else str(position)
