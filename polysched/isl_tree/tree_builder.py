"""What importing a tree and importing a map share: follow instances down to the leaves, and account for each one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeVar

import islpy as isl

from polysched.errors import ArgumentError, IllegalSchedule, Instance
from polysched.isl_tree.renaming import named_function, named_set, with_escaped_sizes
from polysched.model.affine import iterator_names, size_names, to_sizes
from polysched.model.sizes import Assumption
from polysched.model.state import State
from polysched.model.statements import Statement
from polysched.model.tree import Band, Leaf, Loop, Node, is_empty, sequence
from polysched.polyhedra.canonical_text import unrestricted
from polysched.polyhedra.names import escape, unescape
from polysched.polyhedra.sets import SET, coordinate, graph, smallest_point

# Our tree has a node for each band member, and passes walk it by recursion.
MAX_DEPTH = 200

_Object = TypeVar("_Object", isl.Set, isl.Map, isl.PwAff)


@dataclass(frozen=True)
class StatementPart:
    """The instances of one statement, or of a group, that reach a node, and their value in each loop above it."""

    instances: isl.Set
    values: tuple[isl.PwAff, ...] = ()

    def merged(self, other: StatementPart) -> StatementPart:
        """Both parts, which have no instance in common."""
        pairs = zip(self.values, other.values, strict=True)
        values = (piecewise([(self.instances, mine), (other.instances, theirs)]) for mine, theirs in pairs)
        return StatementPart(self.instances.union(other.instances).coalesce(), tuple(values))


Parts = Mapping[str, StatementPart]


def piecewise(pieces: list[tuple[isl.Set, isl.PwAff]]) -> isl.PwAff:
    """The function that has each value on its own instances."""
    first = pieces[0][1]
    if all(value is first or value.plain_is_equal(first) for _, value in pieces):
        return first
    return reduce(isl.PwAff.union_add, (value.intersect_domain(where) for where, value in pieces)).coalesce()


def functions_of(relation: isl.Map) -> tuple[isl.PwAff, ...]:
    """Each coordinate of the image, for a single-valued `relation`."""
    function = isl.PwMultiAff.from_map(relation)
    return tuple(function.get_at(n) for n in range(relation.dim(isl.dim_type.out)))


class TreeBuilder:
    """Builds our tree from the top down. Its loops have no names yet."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.sizes = state.sizes
        self._size_names = set(state.sizes.names)
        self._position = {name: n for n, name in enumerate(state.statements)}
        self._placed: dict[str, isl.Set] = {}
        self._built: list[tuple[str, StatementPart]] = []
        self._cuts: dict[str, list[tuple[isl.Set, str]]] = {}
        self._assumed: list[isl.Set] = []

    def sized(self, found: _Object, where: str) -> _Object:
        """`found` in terms of the program's sizes. It may use no other parameter."""
        found = with_escaped_sizes(found)
        for name in size_names(found.get_space()):
            if name not in self._size_names:
                known = ", ".join(self.sizes.names) or "none"
                raise ArgumentError(f"{where} uses the unknown parameter {name}; the program's sizes are {known}")
        return found

    def name_of(self, space: isl.Space, where: str) -> str:
        if space.is_params() or not (name := space.get_tuple_name(SET)) or space.is_wrapping():
            raise ArgumentError(f"{where} holds {space}, which is not of the form Statement[iterators]")
        return unescape(name)

    def is_statement(self, name: str, dimensions: int) -> bool:
        return name in self.state.statements and len(self.state.statements[name].iterators) == dimensions

    def statement(self, name: str, dimensions: int, where: str) -> Statement:
        if name not in self.state.statements:
            known = ", ".join(list(self.state.statements)[:40]) or "none"
            raise ArgumentError(f"{where} has the unknown statement {name}; the statements are {known}")
        statement = self.state.statements[name]
        if dimensions != len(statement.iterators):
            raise ArgumentError(
                f"{where} gives {name} {dimensions} dimensions, but it is {name}[{', '.join(statement.iterators)}]"
            )
        return statement

    def respelled(self, points: isl.Set, name: str) -> isl.Set:
        return points if points.get_tuple_name() == escape(name) else points.set_tuple_name(escape(name))

    def assume(self, requirement: Assumption) -> None:
        self.sizes = self.sizes.require(requirement)
        self._assumed.append(to_sizes(requirement.condition))

    def possible(self, points: isl.Set) -> isl.Set:
        """`points`, at the sizes that a call can have."""
        return reduce(isl.Set.intersect_params, self._assumed, points.intersect_params(self.state.sizes.context))

    def forbid(self, name: str, points: isl.Set, reason: str, detail: str = "") -> None:
        """Unless `points` is empty, raise `IllegalSchedule`, with one of them in the place of `{}` in `reason`."""
        if points.is_empty() or (possible := self.possible(points)).is_empty():
            return
        sizes, coordinates = smallest_point(possible)
        names = [found or f"i{n}" for n, found in enumerate(iterator_names(points))]
        if self.is_statement(name, len(names)):
            names = list(self.state.statements[name].iterators)
        instance = Instance(name, dict(zip(names, coordinates, strict=True)))
        sizes = {unescape(size): value for size, value in sorted(sizes.items())}
        relevant = [f"{size} = {sizes[size]}" for size in sorted(size_names(points.drop_unused_params().get_space()))]
        when = f" when {', '.join(relevant)}" if relevant else ""
        raise IllegalSchedule(reason.replace("{}", str(instance)) + when, detail=detail, source=instance, sizes=sizes)

    def single_valued(self, name: str, times: isl.Map, cause: str) -> isl.Map:
        """`{ instance -> time }`, once no instance has two times at sizes that a call can have."""
        if times.is_single_valued():
            return times
        pairs = times.range_product(times)  # instance -> [time -> time]
        different = pairs.intersect_range(isl.Map.lex_lt(times.get_space().range()).wrap()).domain()
        self.forbid(name, different, "runs {} twice", cause)
        return times.subtract_domain(different)

    def note_cut(self, name: str, instances: isl.Set, cause: str) -> None:
        """Record the `cause` to report if one of `instances` gets to no leaf. The deepest node's cause wins."""
        self._cuts.setdefault(name, []).append((instances, cause))

    def under_loop(self, parts: Parts, functions: Mapping[str, isl.PwAff], where: str) -> Parts:
        """`parts` with one more loop above them."""
        inside = {}
        for name, part in parts.items():
            function = functions.get(name)
            if function is None or not function.isa_aff():
                undefined = part.instances if function is None else part.instances.subtract(function.domain())
                self.forbid(name, undefined, f"gives {{}} no value in {where}")
            if function is not None:
                inside[name] = StatementPart(part.instances, (*part.values, unrestricted(function)))
        return inside

    def checkpoint(self) -> int:
        """Take this before building a subtree, and give it to `loop`."""
        return len(self._built)

    def loop(self, depth: int, checkpoint: int, child: Node) -> Node:
        """The loop at `depth` around `child`, whose leaves are those built since `checkpoint`.

        Its values come from the leaves, since extension and expansion nodes below it bring in statements.
        """
        if is_empty(child):
            return child
        pieces: dict[str, list[tuple[isl.Set, isl.PwAff]]] = {}
        for name, part in self._built[checkpoint:]:
            pieces.setdefault(name, []).append((part.instances, part.values[depth]))
        statements = self.state.statements
        return Loop("", ({name: named_function(piecewise(p), statements[name]) for name, p in pieces.items()},), child)

    def leaves(self, parts: Parts) -> Node:
        """Instances that the tree leaves unordered run statement by statement, in the order of the program."""
        ordered = sorted(parts, key=lambda name: self._position.get(name, -1))
        return sequence(self._leaf(name, parts[name]) for name in ordered)

    def _leaf(self, name: str, part: StatementPart) -> Node:
        statement = self.statement(name, part.instances.dim(SET), "the tree")
        instances = part.instances
        if instances is not statement.domain:
            self.forbid(name, instances.subtract(statement.domain), "runs {}, which the program does not have,")
            whole = statement.domain.is_subset(instances)
            instances = statement.domain if whole else named_set(instances.intersect(statement.domain), statement)
        if instances.is_empty():
            return sequence([])
        if name in self._placed:
            twice = instances.intersect(self._placed[name])
            self.forbid(name, twice, "runs {} twice", "It passes the filters of two branches, or is brought in twice.")
            instances = instances.subtract(self._placed[name]) if not twice.is_empty() else instances
        self._placed[name] = self._placed[name].union(instances).coalesce() if name in self._placed else instances
        self._built.append((name, replace(part, instances=instances)))
        return self._completed(statement, instances, part.values)

    def _completed(self, statement: Statement, instances: isl.Set, values: Iterable[isl.PwAff]) -> Node:
        """The leaf, inside a loop for each iterator that the loops above it do not determine."""
        node: Node = Leaf(statement.name, instances)
        times = graph(self.possible(instances), values)
        if times.is_injective():
            return node
        added = []
        for position in range(len(statement.iterators)):
            iterator = named_function(coordinate(instances.get_space().drop_all_params(), position), statement)
            if not times.reverse().apply_range(isl.Map.from_pw_aff(iterator)).is_single_valued():
                times = times.flat_range_product(isl.Map.from_pw_aff(iterator))
                added.append(iterator)
        for iterator in reversed(added):
            node = Loop("", ({statement.name: iterator},), node, band=Band() if iterator is added[0] else None)
        return node

    def finish(self, tree: Node, cause: str) -> Node:
        """`tree`, once it is known to run every instance. `cause` says why one that no node has seen is missing."""
        outside: dict[str, StatementPart] = {}
        for name, statement in self.state.statements.items():
            if (placed := self._placed.get(name)) is statement.domain:
                continue
            missing = statement.domain if placed is None else statement.domain.subtract(placed)
            for seen, why in [*reversed(self._cuts.get(name, [])), (missing, cause)]:
                if seen.dim(SET) == missing.dim(SET):
                    self.forbid(name, missing.intersect(seen), "never runs {}", why)
            if not missing.intersect_params(self.sizes.context).is_empty():
                outside[name] = StatementPart(missing)
        # `Sizes.context` keeps only convex requirements. Instances that the others rule out still need their leaf.
        return sequence([tree, self.leaves(outside)])
