"""The schedule tree: bands with their loops and flags, branches, marks and statements."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from polysched.analysis.dependences import is_parallel, is_permutable
from polysched.analysis.spans import loop_spans
from polysched.errors import BudgetExceeded, InternalError
from polysched.model.affine import from_function, from_set
from polysched.model.index import product
from polysched.model.marks import EmptyBand
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, Mark, Node, Sequence, chain, children, leaves
from polysched.polyhedra.context import budget, locked
from polysched.views.html import Html, View, left_out, markup, shortened, size, tag
from polysched.views.notation import condition_text, statement_text
from polysched.views.text import label_text, requests

# About a second of isl's time for one fact about one loop.
_BUDGET = 3_000_000

# A loop's value is shown if it is the same for all of its statements, and there are no more of them than this.
_COMPARED = 8

_LONGEST_BODY = 160

_T = TypeVar("_T")

# Words, each with the element that styles it, if any.
_Line = list[tuple[str, str]]


@dataclass(frozen=True)
class _Row:
    """A node. A band has `members`, a line for each loop."""

    depth: int
    title: _Line
    members: tuple[_Line, ...] = ()
    is_leaf: bool = False

    def lines(self) -> list[str]:
        texts = ["  ".join(word for _, word in line) for line in (self.title, *self.members)]
        return [f"{'  ' * self.depth}{'| ' if n else ''}{text}" for n, text in enumerate(texts)]

    def opening(self) -> Html:
        title, *members = (
            Html(" ".join(tag(style, word) if style else markup(word) for style, word in line))
            for line in (self.title, *self.members)
        )
        if self.is_leaf:
            return tag("div", title)
        return Html(f"<details open>{tag('summary', title, *(tag('div', member) for member in members))}")


class Outline(View):
    """The schedule tree. In a notebook, a click on a node folds what is under it."""

    def __init__(self, state: State) -> None:
        self._state = state

    @locked
    def __repr__(self) -> str:
        return "\n".join(line for row in _rows(self._state, self._state.tree, 0) for line in row.lines())

    @locked
    def _html(self, room: int) -> Html:
        parts, depth, shown = [], 0, 0
        for row in _rows(self._state, self._state.tree, 0):
            opening = row.opening()
            if (room := room - size(opening) - (0 if row.is_leaf else len("</details>"))) < 0:
                break
            parts += ["</details>" * (depth - row.depth), opening]
            depth, shown = row.depth + (not row.is_leaf), shown + row.is_leaf
        tree = tag("div", Html("".join([*parts, "</details>" * depth])), class_="tree")
        hidden = len(leaves(self._state.tree)) - shown
        return markup(tree, left_out(hidden, "statement", "print(schedule.outline()) shows all"))


def _rows(state: State, node: Node, depth: int) -> Iterator[_Row]:
    if isinstance(node, Leaf):
        yield _Row(depth, _leaf(state, node), is_leaf=True)
        return
    if isinstance(node, Loop):
        band = chain(node)
        band = band[: next((n for n, loop in enumerate(band) if n and loop.band is not None), len(band))]
        flag = _flag(lambda: is_permutable(state, band), "permutable")
        yield _Row(depth, [("b", "band"), *flag], tuple(_member(state, loop) for loop in band))
        node = band[-1]
    elif isinstance(node, Sequence):
        yield _Row(depth, [("b", "sequence" if node.ordered else "set")])
    elif isinstance(node, Mark) and node.label == EmptyBand():
        yield _Row(depth, [("b", "band"), ("u", "permutable"), ("i", "no loops")])
    else:
        yield _Row(depth, [("b", "mark"), ("mark", label_text(node.label))])
    for child in children(node):
        yield from _rows(state, child, depth + 1)


def _member(state: State, loop: Loop) -> _Line:
    value = _within_budget(lambda: _value(state, loop))
    extent = _within_budget(lambda: product(span.extent for span in loop_spans(state, loop)))
    return [
        ("var", loop.name),
        *([("", f"= {value}")] if value and value != loop.name else []),
        ("i", f"extent {'?' if extent is None else extent}"),
        *_flag(lambda: is_parallel(state, loop), "parallel"),
        *(("mark", request) for request in requests(loop)),
    ]


def _value(state: State, loop: Loop) -> str | None:
    if len(leaves(loop)) > _COMPARED:
        return None
    texts = set()
    for place in state.places_under(loop):
        iterators = state.statements[place.leaf.statement].iterators
        texts.add(", ".join(str(from_function(value, iterators)) for value in place.values([loop])))
    return texts.pop() if len(texts) == 1 else None


def _leaf(state: State, leaf: Leaf) -> _Line:
    statement = state.statements[leaf.statement]
    line = [
        ("em", f"{statement.name}({', '.join(statement.iterators)})"),
        ("", shortened(statement_text(statement), _LONGEST_BODY)),
    ]
    if len(state.leaves[statement.name]) > 1:
        part = _within_budget(lambda: from_set(leaf.instances.gist(statement.domain), statement.iterators))
        line.append(("i", f"where {'?' if part is None else condition_text(part, statement.iterators)}"))
    return line


def _flag(holds: Callable[[], bool], word: str) -> _Line:
    answer = _within_budget(holds)
    return [("i", f"{word}?")] if answer is None else [("u", word)] * answer


def _within_budget(work: Callable[[], _T]) -> _T | None:
    """None where isl would take too long. The view shows a question mark there."""
    try:
        with budget("drawing the tree", _BUDGET):
            return work()
    except (InternalError, BudgetExceeded):
        return None
