"""`sum(term for ...)` and its kin as functions with loops, so that their bounds may be large or symbolic."""

import ast
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from polysched.frontend.python.syntax.ast_helpers import Block, mentions, spliced
from polysched.polyhedra.names import fresh


class Reducer(NamedTuple):
    """`step` gives the next total from `total` and `term`. A `start` of None is no total yet."""

    start: Any
    step: str
    function: Callable[..., Any] | None = None


REDUCERS: dict[object, Reducer] = {
    sum: Reducer(0, "{total} + TERM"),
    math.prod: Reducer(1, "{total} * TERM"),
    any: Reducer(False, "{total} | {function}(TERM)", bool),
    all: Reducer(True, "{total} & {function}(TERM)", bool),
    max: Reducer(None, "TERM if {total} is None else {function}({total}, TERM)", max),
    min: Reducer(None, "TERM if {total} is None else {function}({total}, TERM)", min),
}
# These skip the terms that Python skips, and so run in order.
STOPPING: dict[object, Reducer] = {
    any: Reducer(False, "{total} or {function}(TERM)", bool),
    all: Reducer(True, "{total} and {function}(TERM)", bool),
}


@lru_cache(maxsize=256)
def as_loops(terms: ast.GeneratorExp | ast.ListComp, reducer: Reducer) -> ast.FunctionDef:
    """A function of the outermost iterable, which Python evaluates outside, the start, and `reducer.function`."""
    taken = mentions([terms])
    items, total, function = (fresh(name, taken, "_") for name in ("items", "total", "function"))
    body = spliced(f"{total} = {reducer.step.format(total=total, function=function)}", terms, TERM=terms.elt)
    body = _in_loops(terms, items, body)
    (found,) = spliced(f"def fold({items}, {total}, {function}):\n BODY\n return {total}", terms, BODY=body)
    assert isinstance(found, ast.FunctionDef)
    return found


@lru_cache(maxsize=256)
def as_search(terms: ast.GeneratorExp, has_default: bool) -> ast.FunctionDef:
    """`next(terms)`, as a function of the outermost iterable and the default."""
    items, default = (fresh(name, mentions([terms]), "_") for name in ("items", "default"))
    body = _in_loops(terms, items, spliced("return TERM", terms, TERM=terms.elt))
    end = f"return {default}" if has_default else "raise StopIteration"
    (found,) = spliced(f"def first({items}, {default}=None):\n BODY\n {end}", terms, BODY=body)
    assert isinstance(found, ast.FunctionDef)
    return found


def _in_loops(terms: ast.GeneratorExp | ast.ListComp, items: str, body: Block) -> Block:
    """`body` under the loops and the tests of `terms`. The outermost loop is over the variable `items`."""
    for part in reversed(terms.generators):
        for test in reversed(part.ifs):
            body = spliced("if TEST: BODY", test, TEST=test, BODY=body)
        text = f"for TARGET in {items if part is terms.generators[0] else 'ITEMS'}: BODY"
        body = spliced(text, part.iter, TARGET=part.target, ITEMS=part.iter, BODY=body)
    return body
