"""Guards: what a trace read from outside its arguments, so that a later call can tell whether the trace still holds.

A guard is a way to make the read again, and a snapshot of what it gave. The snapshot of an opaque object says only
which object it is: `boundary` ensures that whatever is read from such an object becomes a guard too.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from polysched.arguments.snapshots import BUFFERS, Identity, Met, frozen, is_bound, is_settled, opaque_in
from polysched.frontend.python.outside.aliases import has_memory, share_memory, views_in
from polysched.model.signature import Reads

MISSING = object()

_Getter = Callable[[], Any]


class Guards:
    """Each method that reads a value returns it, or `MISSING`, and adds a guard.

    `aliases` has, by position, the arguments that the function also reaches from outside. The guard there is not on
    their elements, but that they are still those arguments.
    """

    def __init__(self, aliases: Mapping[int, object] | None = None) -> None:
        self._keys: set[object] = set()
        # The reads for which the very same object proves that nothing has changed, and the others.
        self._settled: list[tuple[_Getter, object]] = []
        self._snapshots: list[tuple[_Getter, object]] = []
        # By the `id` of an object, the ways in which it has been read.
        self._by_owner: defaultdict[int, list[_Getter]] = defaultdict(list)
        self._aliases = tuple(aliases or ())
        self._met = _numbered((aliases or {}).values())
        # The memory from outside: all that the snapshots hold, and the parts whose contents were used.
        self._buffers: list[object] = []
        self._used: dict[int, object] = {}
        self._written: tuple[int, ...] = ()
        self._returns_views = self._has_gaps = False

    def is_current(self, arguments: Sequence[object] = ()) -> bool:
        """Whether the trace holds for a call with these arguments, which are in the order of the parameters."""
        if self._has_gaps:
            return False
        try:
            for get, same in self._settled:
                if get() is not same and frozen(get()) != frozen(same):
                    return False
            if not self._snapshots and not self._written:
                return True
            met = _numbered([arguments[position] for position in self._aliases]) if self._aliases else {}
            for get, snapshot in self._snapshots:
                if frozen(get(), met) != snapshot:
                    return False
        except Exception:  # The trace that follows meets it too, and says where.
            return False
        return not (self._written or self._returns_views) or self._memory_holds(met, arguments)

    def _memory_holds(self, met: Met, arguments: Sequence[object]) -> bool:
        buffers = _buffers_in(met)
        if all(map(operator.is_, buffers, self._buffers)):
            return not self.clashes(arguments)
        # These are equal to those that were traced, but which parts of them are used is not known.
        buffers += [each for each in self._used.values() if not isinstance(each, BUFFERS)]
        return not self._returns_views and not _sharing(arguments, self._written, buffers)

    def clashes(self, arguments: Sequence[object]) -> list[int]:
        """The positions of the written arguments that share memory with a constant of the program."""
        return _sharing(arguments, self._written, self._used.values()) if arguments else []

    def has_met(self, value: object) -> bool:
        return any(value is each for each in self._buffers)

    def holds_memory_of(self, value: object) -> bool:
        return any(share_memory(value, each) for each in self._buffers)

    def finish(self, arguments: Sequence[object], written: Iterable[int], result: object) -> Any:
        """End the trace. Returns the parts of `result` that are views of arrays from outside, as `views_in` does."""
        if not self.is_current(arguments):
            # Tracing has filled a cache, say. What it read after that was not guarded.
            self._has_gaps = True
        self._buffers, self._met = _buffers_in(self._met), {}
        self._used = {
            key: used for key, used in self._used.items() if not isinstance(used, BUFFERS) or self.holds_memory_of(used)
        }
        self._written = tuple(written) if self._used else ()
        views = views_in(result, self._buffers)
        self._returns_views = views is not None
        return views

    def use(self, value: object) -> None:
        """Note that the elements of `value` go into the program, if it is an array."""
        if has_memory(value):
            self._used[id(value)] = value

    def reads_from(self, value: object) -> Reads:
        """The guards on the opaque objects in `value`, and on the objects that those gave in turn."""
        pending, seen, reads = opaque_in(frozen(value)), set(), []
        while pending:
            if id(owner := pending.pop()) not in seen:
                seen.add(id(owner))
                for get in self._by_owner.get(id(owner), ()):
                    snapshot = frozen(get())
                    if snapshot == frozen(get()):  # A new object each time proves nothing.
                        reads.append((get, snapshot))
                        pending += opaque_in(snapshot)
        return Reads(reads)

    def _read(self, key: object, get: _Getter, *owners: object) -> Any:
        value = get()
        self._keep(key, get, value, *owners)
        return value

    def _keep(self, key: object, get: _Getter, value: object, *owners: object) -> None:
        if key in self._keys:
            return
        self._keys.add(key)
        for owner in owners:
            self._by_owner[id(owner)].append(get)
        if is_settled(value) and not is_bound(value):  # A bound method is a new object each time.
            self._settled.append((get, value))
        else:
            self._snapshots.append((get, frozen(value, self._met)))

    def name(self, namespace: dict[str, Any], name: str) -> Any:
        return self._read((id(namespace), name, "name"), partial(namespace.get, name, MISSING))

    def global_name(self, function: FunctionType, name: str) -> Any:
        if (value := self.name(function.__globals__, name)) is not MISSING:
            return value
        builtins: dict[str, Any] = function.__builtins__  # type: ignore[attr-defined, unused-ignore]
        is_original = getattr(builtins.get(name), "__module__", None) == "builtins"
        return builtins[name] if is_original else self.name(builtins, name)

    def cell(self, cell: Any) -> Any:
        return self._read(id(cell), partial(_cell_contents, cell))

    def attribute(self, owner: object, name: str) -> Any:
        if type(owner) is ModuleType and name in vars(owner):
            return self._read((id(owner), name), partial(vars(owner).get, name, MISSING), owner)
        return self._read((id(owner), name), partial(getattr, owner, name, MISSING), owner)

    def contents(self, value: object) -> None:
        if not is_settled(value):
            self._read(id(value), lambda: value)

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
            self._keep(key, outcome, (MISSING, type(error)), *args[:1])
            raise
        self._keep(key, outcome, value, *args[:1])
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


def _numbered(aliases: Iterable[object]) -> Met:
    return {id(value): (number, None) for number, value in enumerate(aliases)}


def _buffers_in(met: Met) -> list[object]:
    return [value for _, value in met.values() if isinstance(value, BUFFERS)]


def _sharing(arguments: Sequence[object], positions: Iterable[int], buffers: Collection[object]) -> list[int]:
    return [position for position in positions for each in buffers if share_memory(arguments[position], each)]


def _hold_the_same(a: dict[str, object], b: dict[str, object]) -> bool:
    return list(a) == list(b) and all(map(operator.is_, a.values(), b.values()))


def _cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
