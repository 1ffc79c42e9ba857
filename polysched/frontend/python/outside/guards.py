"""Guards: what a trace read from outside its arguments, so that a later call can tell whether the trace still holds.

A guard is a way to make the read again, and a snapshot of what it gave. The snapshot of an opaque object says only
which object it is: `boundary` ensures that whatever is read from such an object becomes a guard too. That of an array
leaves out its elements, which have a guard of their own only if the program holds them as constants.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from polysched.arguments.buffers import Buffer, describe, is_array, overlaps
from polysched.arguments.implicit import Place, Read
from polysched.arguments.snapshots import BUFFERS, Identity, Outline, frozen, is_bound, is_settled, opaque_in
from polysched.arguments.trees import flatten, leaf_names
from polysched.errors import ArgumentError
from polysched.model.signature import Reads
from polysched.polyhedra.names import fresh

MISSING = object()

_Getter = Callable[[], Any]


class _Outside(NamedTuple):
    """An array that has been read, with its number among those. It has no `place` if it cannot be read again."""

    number: int
    name: str
    place: Place | None


class Guards:
    """Each method that reads a value returns it, or `MISSING`, and adds a guard. No array gets a `taken` name."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._keys: set[object] = set()
        # The reads for which the very same object proves that nothing has changed, and the others.
        self._settled: list[tuple[_Getter, object]] = []
        self._snapshots: list[tuple[_Getter, object]] = []
        # By the `id` of an object, the ways in which it has been read.
        self._by_owner: defaultdict[int, list[_Getter]] = defaultdict(list)
        self._met, self._names = Outline(), set(taken)
        self._outside: dict[int, _Outside] = {}
        # By the number of an array: its elements, if they are constants, and which argument it is, if any.
        self._held: dict[int, object] = {}
        self._positions: dict[int, int | None] = {}
        # The positions of the arguments that the program writes, and the numbers of the arrays.
        self._written: Sequence[int] = ()
        self._written_outside: Sequence[int] = ()
        self._has_gaps = False

    def is_current(self, arguments: Sequence[object] = ()) -> bool:
        """Whether the trace holds for a call with these arguments, which are in the order of the parameters."""
        if self._has_gaps:
            return False
        try:
            for get, same in self._settled:
                if get() is not same and frozen(get()) != frozen(same):
                    return False
            if not self._snapshots:
                return True
            met = Outline()
            for get, snapshot in self._snapshots:
                if frozen(get(), met) != snapshot:
                    return False
        except Exception:  # The trace that follows meets it too, and says where.
            return False
        if any(frozen(met.arrays[number]) != elements for number, elements in self._held.items()):
            return False
        if self._positions and self._positions != _positions(self._positions, met, arguments):
            return False
        return not (self._written or self._written_outside) or self._clash(met, arguments) is None

    def _clash(self, met: Outline, arguments: Sequence[object]) -> object | None:
        """An array that is written, and shares memory with a constant of the program."""
        whole = {id(each) for each in met.arrays}
        constants = [each for _, each in met.values() if isinstance(each, BUFFERS) and id(each) not in whole]
        constants += [met.arrays[number] for number in self._held]
        written = [arguments[position] for position in self._written] if arguments else []
        written += [met.arrays[number] for number in self._written_outside]
        return next((one for one in written for other in constants if _share_memory(one, other)), None)

    def finish(self, arguments: dict[str, object], written: Collection[str]) -> None:
        """End the trace, which writes to the arrays with these names."""
        values, met = list(arguments.values()), self._met
        self._positions = _positions(self._positions, met, values)
        if not self.is_current(values):
            # Tracing has filled a cache, say. What it read after that was not guarded.
            self._has_gaps = True
        self._written = [position for position, name in enumerate(arguments) if name in written]
        self._written_outside = [each.number for each in self._outside.values() if each.name in written]
        if (array := self._clash(met, values)) is not None:
            name = next((name for name in arguments if arguments[name] is array), None) or self._outside[id(array)].name
            problem = "shares memory with an array that the function reads from outside; pass that as an argument too"
            raise ArgumentError(f"{name} is written, but {problem}", argument=name)
        self._met, self._outside = Outline(), {}  # A program keeps no array alive that its name has let go of.

    def reaches(self, container: object) -> bool:
        """Whether the function reads this very container from outside."""
        met = Outline()
        for get, _ in self._snapshots:
            frozen(get(), met)
        return id(container) in met or id(container) in self._by_owner

    def outside(self, value: object) -> tuple[str, Place | None] | None:
        """The name and the place of an array that has been read, and None for any other value."""
        return self._outside[id(value)][1:] if id(value) in self._outside else None

    def hold(self, array: object) -> None:
        """Guard the elements of an array that has been read."""
        self._held[self._outside[id(array)].number] = frozen(array)

    def held_beside(self, array: object) -> list[str]:
        """The names of the arrays whose elements are guarded, and that share memory with this one."""
        held = (self._met.arrays[number] for number in self._held)
        return [self._outside[id(each)].name for each in held if _share_memory(each, array)]

    def compare_with_arguments(self, array: object) -> None:
        """Guard which argument an array that has been read is, or that it is none."""
        self._positions[self._outside[id(array)].number] = None

    def new_name(self, wanted: str) -> str:
        self._names.add(name := fresh(wanted, self._names, "_"))
        return name

    def reads_from(self, value: object) -> Reads:
        """The guards on the opaque objects in `value`, and on the objects that those gave in turn."""
        held = {id(self._met.arrays[number]) for number in self._held}
        pending, seen, reads = opaque_in(frozen(value)), set(), []
        while pending:
            if id(owner := pending.pop()) not in seen:
                seen.add(id(owner))
                for get in self._by_owner.get(id(owner), ()):
                    outline = frozen(found := get(), met := Outline())
                    if outline == frozen(get(), Outline()):  # A new object each time proves nothing.
                        pending += opaque_in(outline)
                        if held.issuperset(map(id, met.arrays)):  # Each call reads the others anyway.
                            reads.append((get, frozen(found)))
        return Reads(reads)

    def _read(self, key: object, name: str, get: _Getter, *owners: object) -> Any:
        value = get()
        self._keep(key, name, get, value, *owners)
        return value

    def _keep(self, key: object, name: str, get: _Getter, value: object, *owners: object) -> None:
        outline = frozen(value, alone := Outline())
        # A getter may make new arrays each time.
        if key in self._keys and all(id(array) in self._outside for array in alone.arrays):
            return
        self._keys.add(key)
        for owner in owners:
            self._by_owner[id(owner)].append(get)
        if not alone and not is_bound(value):  # A bound method is a new object each time.
            self._settled.append((get, value))
            return
        count = len(self._met.arrays)
        self._snapshots.append((get, frozen(value, self._met)))
        if len(self._met.arrays) > count:
            read = Read(name, get, None if value is alone.arrays[0] else outline, owners)
            self._name_arrays(read, value, alone, count)

    def _name_arrays(self, read: Read, value: object, alone: Outline, first: int) -> None:
        """Those that a read is the first to give."""
        leaves: list[object] = []
        paths = leaf_names(read.name, flatten(value, leaves, is_array))
        names = dict(zip(map(id, leaves), paths, strict=True))
        positions = {id(array): position for position, array in enumerate(alone.arrays)}
        for number, array in enumerate(self._met.arrays[first:], first):
            name = self.new_name(names.get(id(array), read.name))
            self._outside[id(array)] = _Outside(number, name, Place(read, positions[id(array)]))

    def name(self, namespace: dict[str, Any], name: str) -> Any:
        return self._read((id(namespace), name, "name"), name, partial(namespace.get, name, MISSING))

    def global_name(self, function: FunctionType, name: str) -> Any:
        if (value := self.name(function.__globals__, name)) is not MISSING:
            return value
        builtins: dict[str, Any] = function.__builtins__  # type: ignore[attr-defined, unused-ignore]
        is_original = getattr(builtins.get(name), "__module__", None) == "builtins"
        return builtins[name] if is_original else self.name(builtins, name)

    def cell(self, cell: Any, name: str) -> Any:
        return self._read(id(cell), name, partial(_cell_contents, cell))

    def attribute(self, owner: object, name: str) -> Any:
        if type(owner) is ModuleType and name in vars(owner):
            return self._read((id(owner), name), _word(name), partial(vars(owner).get, name, MISSING), owner)
        return self._read((id(owner), name), _word(name), partial(getattr, owner, name, MISSING), owner)

    def contents(self, value: object) -> None:
        frozen(value, met := Outline())
        if met:
            self._read(id(value), "bound", lambda: value)

    def argument(self, value: object) -> None:
        """For a constant. A later call passes an equal one, so the arrays in this one can only be constants too."""
        self.contents(value)
        frozen(value, met := Outline())
        for array in met.arrays:
            self._outside[id(array)] = self._outside[id(array)]._replace(place=None)

    def result(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a function that only reads. What it raises is its result too."""

        def outcome() -> Any:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                return MISSING, type(error)

        key = Identity(function), *[frozen(arg) if is_settled(arg) else id(arg) for arg in args], frozen(kwargs)
        try:
            value = function(*args, **kwargs)
        except Exception as error:
            self._keep(key, "result", outcome, (MISSING, type(error)), *args[:1])
            raise
        self._keep(key, "result", outcome, value, *args[:1])
        return value

    def function(self, function: FunctionType) -> None:
        self.attribute(function, "__code__")
        for name in "__defaults__", "__kwdefaults__":
            if getattr(function, name):
                self.attribute(function, name)

    def root(self, function: object, given: Collection[str]) -> None:
        """Guard what the traced callable itself holds. A keyword of a partial that is `given` is an argument."""
        while type(function) is partial:
            self.result(_hold_the_same, function.keywords, dict(function.keywords))
            self.contents((function.args, *[value for name, value in function.keywords.items() if name not in given]))
            function = function.func
        self.contents(function.__self__ if isinstance(function, MethodType) else function)


def _word(attribute: str) -> str:
    """`getattr` takes any text."""
    return attribute.strip("_") if attribute.strip("_").isidentifier() else "attribute"


def _positions(numbers: Iterable[int], met: Outline, arguments: Sequence[object]) -> dict[int, int | None]:
    positions = {id(argument): position for position, argument in enumerate(arguments)}
    return {number: positions.get(id(met.arrays[number])) for number in numbers}


def _share_memory(a: object, b: object) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and not np.may_share_memory(a, b):
        return False
    first, second = _memory(a), _memory(b)
    return first is not None and second is not None and overlaps(first, second)


def _memory(value: Any) -> Buffer | None:
    if isinstance(value, BUFFERS):
        array = np.asarray(value)
        return None if array.dtype.hasobject else describe(array)
    with suppress(ArgumentError):
        return describe(value)
    return None


def _hold_the_same(a: dict[str, object], b: dict[str, object]) -> bool:
    return list(a) == list(b) and all(map(operator.is_, a.values(), b.values()))


def _cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
