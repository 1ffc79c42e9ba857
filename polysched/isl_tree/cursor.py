"""An immutable, typed cursor over an isl schedule tree, for passes that users write."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any, Concatenate, ParamSpec, TypeVar

import islpy as isl

from polysched.errors import ArgumentError
from polysched.isl_tree.branches import Branch, branches_of, mapped, node_at, path_of, with_branches
from polysched.polyhedra.context import LOCK, options
from polysched.polyhedra.names import unescape
from polysched.polyhedra.sets import SET, sets_of, val
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.isl_tree.band_members import member_extent, member_names
    from polysched.polyhedra.parsing import read_sets, read_tree

KINDS = ("band", "context", "domain", "expansion", "extension", "filter", "guard", "leaf", "mark", "sequence", "set")

_P = ParamSpec("_P")
_R = TypeVar("_R")
_C = TypeVar("_C", bound="Cursor")


def _guarded(method: Callable[Concatenate[_C, _P], _R]) -> Callable[Concatenate[_C, _P], _R]:
    """Hold isl's lock, and turn isl's refusal into an error that says where it happened."""

    @functools.wraps(method)
    def wrapper(self: _C, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        with LOCK:
            try:
                return method(self, *args, **kwargs)
            except isl.Error as error:
                cause = str(error).partition("failed: ")[2].partition(" in /")[0]
                raise ArgumentError(f"{method.__name__} is not possible on {self!r}: {cause}") from error

    return wrapper


class Cursor:
    """A position in a schedule tree. An edit returns a cursor at the same position in a new tree, which is `.tree`.

    No edit is checked against dependences here: that happens when the tree is adopted.
    """

    __slots__ = ("_node",)
    _node: isl.ScheduleNode

    def __new__(cls, tree: isl.Schedule | isl.ScheduleNode | str) -> Cursor:
        """The root of a tree or of its text, or the position of one of isl's nodes."""
        with LOCK:
            return _at(node_at(read_tree(tree), path_of(tree) if isinstance(tree, isl.ScheduleNode) else ()))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a cursor is immutable; its edits return a new one")

    @_guarded
    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (str(self.tree), self.path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cursor) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        detail = f" {self.name!r}" if isinstance(self, MarkCursor) else ""
        return f"<{self.kind}{detail} at /{'/'.join(map(str, self.path))}>"

    @property
    @_guarded
    def tree(self) -> isl.Schedule:
        return self._node.get_schedule()

    @property
    def node(self) -> isl.ScheduleNode:
        """isl's own node, for what the cursor lacks. `Cursor(node)` leads back."""
        return self._node

    @property
    @_guarded
    def kind(self) -> str:
        """One of `KINDS`."""
        return isl.schedule_node_type(self._node.get_type()).name

    @property
    @_guarded
    def path(self) -> tuple[int, ...]:
        """The child taken at each node from the root down."""
        return path_of(self._node)

    @property
    @_guarded
    def instances(self) -> isl.UnionSet:
        """The instances that run in this subtree, apart from those that its extension nodes add."""
        return (self._node.child(0) if self.kind in ("domain", "filter") else self._node).get_domain()

    @property
    @_guarded
    def statements(self) -> tuple[str, ...]:
        return tuple(unescape(points.get_tuple_name() or "") for points in sets_of(self.instances))

    @property
    @_guarded
    def root(self) -> Cursor:
        return _at(self._node.root())

    @property
    @_guarded
    def parent(self) -> Cursor:
        if not self._node.has_parent():
            raise ArgumentError(f"{self!r} is the root and has no parent")
        return _at(self._node.parent())

    @property
    @_guarded
    def children(self) -> tuple[Cursor, ...]:
        return tuple(_at(self._node.child(n)) for n in range(self._node.n_children()))

    @_guarded
    def child(self, position: int = 0) -> Cursor:
        return _at(self._node.child(self._position(position, self._node.n_children(), "child")))

    def walk(self) -> Iterator[Cursor]:
        """This node and all below it, parents first."""
        stack: list[Cursor] = [self]
        while stack:
            yield (cursor := stack.pop())
            stack.extend(reversed(cursor.children))

    def find_all(self, wanted: str | Callable[[Cursor], object]) -> list[Cursor]:
        """The nodes of `walk` that are of a kind, or that pass a test."""
        return list(self._matching(wanted))

    def find(self, wanted: str | Callable[[Cursor], object]) -> Cursor:
        """The first of `find_all`."""
        if (found := next(self._matching(wanted), None)) is None:
            kinds = ", ".join(sorted({cursor.kind for cursor in self.walk()}))
            what = f"{wanted} node" if isinstance(wanted, str) else "node that passes the test"
            raise ArgumentError(f"there is no {what} under {self!r}; found only {kinds}")
        return found

    def band(self, loop: str) -> BandCursor:
        """The band in this subtree that has the loop of this name."""
        bands = [cursor for cursor in self.walk() if isinstance(cursor, BandCursor)]
        if (found := next((band for band in bands if loop in band.names), None)) is None:
            names = ", ".join(dict.fromkeys(name for band in bands for name in band.names if name)) or "none"
            raise ArgumentError(f"there is no loop {loop!r} under {self!r}; the loops are {names}")
        return found

    def as_band(self) -> BandCursor:
        return self._as(BandCursor, "a band")

    def as_sequence(self) -> SequenceCursor:
        return self._as(SequenceCursor, "a sequence or a set")

    def as_mark(self) -> MarkCursor:
        return self._as(MarkCursor, "a mark")

    def as_filter(self) -> FilterCursor:
        return self._as(FilterCursor, "a filter")

    @_guarded
    def insert_mark(self, name: str) -> MarkCursor:
        """A new mark in this position, over this subtree."""
        if not isinstance(name, str) or not name or not name.isprintable() or '"' in name or "\\" in name:
            raise ArgumentError(f"a mark's name is printable text with no quote or backslash, not {name!r}")
        return _at(self._node.insert_mark(isl.Id(name))).as_mark()

    @_guarded
    def insert_band(self, members: isl.MultiUnionPwAff | str) -> BandCursor:
        """A new band in this position, over this subtree. Its text is like `[{ S[i, j] -> [i + j] }]`."""
        if not isinstance(members, isl.MultiUnionPwAff | str):
            raise ArgumentError(f"a band's members are an isl.MultiUnionPwAff or text, not {type(members).__name__}")
        return _at(self._node.insert_partial_schedule(isl.MultiUnionPwAff(str(members)))).as_band()

    @_guarded
    def map(self, change: Callable[[Cursor], Cursor]) -> Cursor:
        """Edit each node of this subtree, children first. `change` may return a cursor at or below the one it got."""

        def changed(node: isl.ScheduleNode) -> isl.ScheduleNode:
            result, path = change(given := _at(node)), path_of(node)
            if not isinstance(result, Cursor) or result.path[: len(path)] != path:
                raise ArgumentError(f"map needs a cursor at or below {given!r}, but the function returned {result!r}")
            return result.node.ancestor(len(result.path) - len(path))

        return _at(mapped(self._node, changed))

    def _matching(self, wanted: str | Callable[[Cursor], object]) -> Iterator[Cursor]:
        if not callable(wanted) and wanted not in KINDS:
            raise ArgumentError(f"there is no kind of node called {wanted!r}; the kinds are {', '.join(KINDS)}")
        return filter(wanted if callable(wanted) else lambda cursor: cursor.kind == wanted, self.walk())

    def _as(self, kind: type[_C], expected: str) -> _C:
        if not isinstance(self, kind):
            raise ArgumentError(f"expected {expected}, but found {self!r}")
        return self

    def _position(self, position: object, count: int, noun: str) -> int:
        """isl checks few positions. A negative one counts from the end."""
        if not isinstance(position, Integral) or not -count <= int(position) < count:
            raise ArgumentError(f"{self!r} has no {noun} {position!r}: it has {count}")
        return int(position) % count


class MarkCursor(Cursor):
    __slots__ = ()

    @property
    @_guarded
    def name(self) -> str:
        return self._node.mark_get_id().get_name() or ""

    @_guarded
    def remove(self) -> Cursor:
        """The subtree takes the mark's position."""
        return _at(self._node.delete())


class FilterCursor(Cursor):
    __slots__ = ()

    @property
    @_guarded
    def filter(self) -> isl.UnionSet:
        return self._node.filter_get_filter()


class BandCursor(Cursor):
    """A member is given by its position or by its loop's name."""

    __slots__ = ()

    @property
    @_guarded
    def members(self) -> tuple[isl.UnionPwAff, ...]:
        schedule = self._node.band_get_partial_schedule()
        return tuple(schedule.get_union_pw_aff(n) for n in range(self._node.band_n_member()))

    @property
    @_guarded
    def names(self) -> tuple[str | None, ...]:
        """None for a member that no mark names, as after an edit that gives it other values."""
        return member_names(self._node)

    @property
    @_guarded
    def permutable(self) -> bool:
        return bool(self._node.band_get_permutable())

    @property
    @_guarded
    def coincident(self) -> tuple[bool, ...]:
        return tuple(bool(self._node.band_member_get_coincident(n)) for n in range(self._node.band_n_member()))

    @property
    @_guarded
    def extents(self) -> tuple[int | isl.PwAff, ...]:
        """The most iterations that each member makes: a number if all sizes bound it, else a function of them."""
        return tuple(member_extent(self._node, n) for n in range(self._node.band_n_member()))

    @_guarded
    def with_flags(self, *, permutable: bool | None = None, coincident: Iterable[bool] | None = None) -> BandCursor:
        node = self._node if permutable is None else self._node.band_set_permutable(int(bool(permutable)))
        for member, flag in enumerate(() if coincident is None else self._each(coincident, "flags")):
            node = node.band_member_set_coincident(member, int(bool(flag)))
        return _at(node).as_band()

    @_guarded
    def tile(self, *sizes: int) -> BandCursor:
        """A band of `value // size` over one of `value % size`, with a size for each member."""
        if not all(isinstance(size, Integral) and int(size) > 0 for size in self._each(sizes, "tile sizes")):
            raise ArgumentError(f"tile sizes are integers from 1 up, not {sizes}")
        vector = isl.MultiVal.zero(self._node.band_get_space())
        for member, size in enumerate(sizes):
            vector = vector.set_val(member, val(int(size)))
        with options(tile_scale_tile_loops=0, tile_shift_point_loops=1):
            tiles = self._node.band_tile(vector)
        # Both bands inherit the loop types, but only the points should unroll.
        return _at(tiles.band_set_ast_build_options(isl.UnionSet("{ }"))).as_band()

    @_guarded
    def split(self, at: int | str) -> BandCursor:
        """A band of the members before `at`, over one of the rest."""
        if not (position := self._member(at)):
            raise ArgumentError(f"splitting {self!r} at its first member would leave an empty band")
        return _at(self._node.band_split(position)).as_band()

    @_guarded
    def reorder(self, *members: int | str) -> BandCursor:
        """The members in this order, with their flags and loop types."""
        order = [self._member(member) for member in members]
        if sorted(order) != list(range(self._node.band_n_member())):
            raise ArgumentError(f"reorder needs each member of {self!r} once, not {members}")
        schedule = old = self._node.band_get_partial_schedule()
        for position, member in enumerate(order):
            schedule = schedule.set_union_pw_aff(position, old.get_union_pw_aff(member))
        node = self._node.delete().insert_partial_schedule(schedule.reset_tuple_id(SET))
        for position, member in enumerate(order):
            loop_type = isl.ast_loop_type(self._node.band_member_get_ast_loop_type(member))
            node = node.band_member_set_ast_loop_type(position, loop_type)
        coincident = [self.coincident[member] for member in order]
        return _at(node).as_band().with_flags(permutable=self.permutable, coincident=coincident)

    @_guarded
    def remove(self) -> Cursor:
        """The subtree takes the band's position."""
        return _at(self._node.delete())

    def _member(self, member: int | str) -> int:
        if isinstance(member, str) and member in (names := self.names):
            return names.index(member)
        return self._position(member, self._node.band_n_member(), "member")

    def _each(self, values: Iterable[_R], noun: str) -> list[_R]:
        if len(found := list(values)) != self._node.band_n_member():
            raise ArgumentError(f"{self!r} has {self._node.band_n_member()} members, but got {len(found)} {noun}")
        return found


class SequenceCursor(Cursor):
    """A sequence, or a set if it is not `ordered`. Its children are filters, given by position."""

    __slots__ = ()

    @property
    def ordered(self) -> bool:
        return self.kind == "sequence"

    @_guarded
    def reorder(self, *children: int) -> SequenceCursor:
        branches = branches_of(self._node)
        order = [self._position(child, len(branches), "child") for child in children]
        if sorted(order) != list(range(len(branches))):
            raise ArgumentError(f"reorder needs each of the {len(branches)} children of {self!r} once, not {children}")
        return self._with([branches[position] for position in order])

    @_guarded
    def move(self, child: int, to: int) -> SequenceCursor:
        """`child` ends up at position `to`, and the others keep their order."""
        branches = branches_of(self._node)
        source, target = (self._position(position, len(branches), "child") for position in (child, to))
        branches.insert(target, branches.pop(source))
        return self._with(branches)

    @_guarded
    def group(self, first: int, last: int) -> SequenceCursor:
        """The children from `first` to `last`, both included, become one: a filter over a node of this kind."""
        branches = branches_of(self._node)
        start, end = (self._position(position, len(branches), "child") for position in (first, last))
        if not (inner := tuple(branches[start : end + 1])):
            raise ArgumentError(f"child {first} of {self!r} comes after child {last}")
        branches[start : end + 1] = [Branch(functools.reduce(isl.UnionSet.union, (b.filter for b in inner)), inner)]
        return self._with(branches)

    @_guarded
    def split(self, child: int, first: isl.UnionSet | isl.Set | str) -> SequenceCursor:
        """`child` becomes two children with the same subtree: its instances that are in `first`, and the rest."""
        branches = branches_of(self._node)
        position = self._position(child, len(branches), "child")
        old, chosen, instances = branches[position], read_sets(first, "first"), self.child(position).instances
        if instances.intersect(chosen).is_empty() or instances.is_subset(chosen):
            raise ArgumentError(f"{chosen} does not split the instances of child {child}, which are {instances}")
        halves = old.filter.intersect(chosen), old.filter.subtract(chosen)
        branches[position : position + 1] = [Branch(half, old.body) for half in halves]
        return self._with(branches)

    def _with(self, branches: list[Branch]) -> SequenceCursor:
        return _at(with_branches(self._node, branches)).as_sequence()


_CLASSES: dict[str, type[Cursor]] = {
    "band": BandCursor,
    "filter": FilterCursor,
    "mark": MarkCursor,
    "sequence": SequenceCursor,
    "set": SequenceCursor,
}


def _at(node: isl.ScheduleNode) -> Cursor:
    cursor = object.__new__(_CLASSES.get(isl.schedule_node_type(node.get_type()).name, Cursor))
    object.__setattr__(cursor, "_node", node)
    return cursor


def _restored(text: str, path: tuple[int, ...]) -> Cursor:
    with LOCK:
        return _at(node_at(read_tree(text), path))
