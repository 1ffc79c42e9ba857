"""Names for the loops of an imported tree."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import islpy as isl

from polysched.errors import ArgumentError
from polysched.isl_tree.mark_names import LoopName, digest, loop_mark
from polysched.isl_tree.renaming import named_function
from polysched.model.state import State
from polysched.model.tree import Loop, Node, Values, chain, children, leaves, loops, places, with_children
from polysched.polyhedra.names import fresh
from polysched.polyhedra.sets import coordinate


@dataclass(frozen=True, eq=False)
class LoopMark:
    """The names in one mark, and the subtree under it."""

    names: tuple[LoopName, ...]
    subtree: Node


def with_loop_names(tree: Node, marks: list[LoopMark], state: State) -> Node:
    """`tree`, whose loops have one dimension each, with unique names, and merged and bound as `marks` say.

    A loop takes the first of these: the name whose digest it has, the name of the loop of `state` with the same
    values, the iterator that it equals, and `c<depth>`.
    """
    naming = _Naming(tree, state)
    naming.follow(marks)
    naming.infer()
    return naming.rebuilt(tree)


class _Naming:
    def __init__(self, tree: Node, state: State) -> None:
        self.tree = tree
        self.state = state
        self.loops = loops(tree)
        self.digest = cache(lambda loop: digest(loop.dims[0]))
        self.wanted: dict[Loop, LoopName] = {}  # In order of their claim to the name.
        self.later_dims: set[Loop] = set()
        self.names: dict[Loop, str] = {}

    def is_free(self, loop: Loop) -> bool:
        return loop not in self.wanted and loop not in self.later_dims

    def run(self, first: Loop, name: LoopName) -> list[Loop]:
        """The loops that `name` would merge if it began at `first`, or none if they are too few or taken."""
        run = chain(first)[: len(name.digests) or 1]
        return run if len(run) >= len(name.digests) and all(map(self.is_free, run)) else []

    def claim(self, run: list[Loop], name: LoopName) -> None:
        self.wanted[run[0]] = name
        self.later_dims.update(run[1:])

    def claim_by_digest(self, candidates: list[Loop], name: LoopName) -> bool:
        for first in candidates:
            if (run := self.run(first, name)) and tuple(map(self.digest, run)) == name.digests:
                self.claim(run, name)
                return True
        return False

    def follow(self, marks: list[LoopMark]) -> None:
        """Give each name to its loop: where it was, else wherever an edit has moved it, else to each part of it."""
        stale = []
        for mark in marks:
            below = chain(mark.subtree)
            for position, name in enumerate(mark.names):
                name.check_words()
                if not name.digests:
                    if position >= len(below) or not self.is_free(below[position]):
                        raise ArgumentError(f"the mark {loop_mark(mark.names)!r} stands over no loop for {name.name}")
                    self.claim([below[position]], name)
                elif not self.claim_by_digest(below, name):
                    stale.append((name, mark))
        moved: dict[str, list[Loop]] = {}
        for loop in filter(self.is_free, self.loops if stale else []):
            moved.setdefault(self.digest(loop), []).append(loop)
        stale = [(name, mark) for name, mark in stale if not self.claim_by_digest(moved.get(name.digests[0], []), name)]
        for name, mark in stale:
            self.claim_parts(name, mark.subtree)

    def claim_parts(self, name: LoopName, subtree: Node) -> None:
        """A loop that has been distributed has a new digest in each part, but `state` may still know its values."""
        old = self.state.loops.get(name.name)
        if old is None or tuple(digest(self.named(dim, old)) for dim in old.dims) != name.digests:
            return
        for first in loops(subtree):
            if (run := self.run(first, name)) and all(map(_has_values, run, old.dims)):
                self.claim(run, name)

    def named(self, values: Values, loop: Loop) -> Values:
        statements = (self.state.statements[leaf.statement] for leaf in leaves(loop))
        return {statement.name: named_function(values[statement.name], statement) for statement in statements}

    def infer(self) -> None:
        before: dict[str, dict[Loop, None]] = {}
        for place in self.state.places if any(map(self.is_free, self.loops)) else []:
            before.setdefault(place.leaf.statement, {}).update(dict.fromkeys(place.loops))
        marked = {name.name for name in self.wanted.values()}
        for loop in filter(self.is_free, self.loops):
            candidates = [old for old in before.get(next(iter(loop.dims[0])), {}) if len(old.dims) == 1]
            same = [old.name for old in candidates if _has_values(loop, old.dims[0])]
            if same:
                self.claim([loop], LoopName(next((name for name in same if name not in marked), same[0])))
        for place in places(self.tree):
            for depth, loop in enumerate(place.loops):
                if self.is_free(loop):
                    self.claim([loop], LoopName(self.iterator(loop) or f"c{depth}"))
        first: Mapping[str, Loop] = {name.name: loop for loop, name in reversed(self.wanted.items())}
        taken, repeats = set(first), Counter[str]()
        for loop in filter(self.wanted.__contains__, self.loops):
            name = self.wanted[loop].name
            if first[name] is not loop:
                stem = re.sub(r"#[0-9]+$", "", name)
                repeats[stem] += 1
                # Starting from the last repeat keeps 300 loops called `i` from taking quadratic time.
                name = f"{stem}#{repeats[stem] + 1}"
                taken.add(name := name if name not in taken else fresh(stem, taken))
            self.names[loop] = name

    def iterator(self, loop: Loop) -> str | None:
        """The iterator that the loop follows in each statement that it does not hold at one value."""
        found = []
        for name, value in loop.dims[0].items():
            iterators = self.state.statements[name].iterators
            space = value.get_domain_space()
            equal = [iterators[n] for n in range(len(iterators)) if value.plain_is_equal(coordinate(space, n))]
            if not equal and value.involves_dims(isl.dim_type.in_, 0, len(iterators)):
                return None
            found += equal
        return found[0] if found else None

    def rebuilt(self, node: Node) -> Node:
        if not isinstance(node, Loop):
            return with_children(node, [self.rebuilt(child) for child in children(node)])
        name = self.wanted[node]
        run = chain(node)[: len(name.digests) or 1]
        return replace(
            node,
            name=self.names[node],
            dims=tuple(loop.dims[0] for loop in run),
            child=self.rebuilt(run[-1].child),
            binding=name.binding,
            vector="vector" in name.words,
            unroll=any(loop.unroll for loop in run),
            coincident=node.coincident and all(loop.coincident for loop in run),
        )


def _has_values(loop: Loop, values: Values) -> bool:
    """Whether each instance under `loop` has the same value there as in `values`."""
    for leaf in leaves(loop):
        mine, theirs = loop.dims[0][leaf.statement], values.get(leaf.statement)
        if theirs is None or not (mine.plain_is_equal(theirs) or leaf.instances.is_subset(mine.eq_set(theirs))):
            return False
    return True
