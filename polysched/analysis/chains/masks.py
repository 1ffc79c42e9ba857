"""Find the tiles of columns that a mask on the indices leaves with nothing to add.

    s = where(j <= i, x[i, j], -inf);   m = max(s);   o = sum(exp(s - m)*v[j, d])

Where `j > i`, the maximum gets its neutral value and the sum gets `0*v[j, d]`. That is 0, but only if `v[j, d]` is
finite: otherwise NumPy's result is NaN. So a tile of such columns can be left out if the first and the last column
with such a value are known for each `d`. They are the same for all rows, and take one look at `v`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import product

import islpy as isl
import numpy as np

from polysched.analysis.chains.reading import COLUMN, Chain
from polysched.analysis.chains.repairs import Summary
from polysched.analysis.chains.totals import Total, totals_in
from polysched.analysis.evaluation import applied
from polysched.analysis.spans import outer_names
from polysched.model.affine import from_function, to_map
from polysched.model.dtypes import BOOL, INT64, is_float
from polysched.model.expressions import (
    Apply,
    Checked,
    Constant,
    Expression,
    IndexValue,
    constant,
    loads_of,
    postorder,
    rewrite,
    test,
    variables_of,
    with_parts,
)
from polysched.model.index import (
    FALSE,
    TRUE,
    ZERO,
    Index,
    all_of,
    any_of,
    at_least,
    equal,
    index,
    less,
    maximum,
    minimum,
    negation,
    select,
)

# Each combination of the tests' values is tried.
_MOST_TESTS = 4


@dataclass(frozen=True)
class Mask:
    """Where `is_idle`, no column changes a total, but for a NaN in those whose test in `spoils` holds there."""

    is_idle: Index
    spoils: Mapping[Total, Expression]


@dataclass(frozen=True)
class TileRun:
    """Where it `exists` for a row, the tiles from the largest of `firsts` to the least of `lasts`."""

    exists: Index
    firsts: list[Index]
    lasts: list[Index]

    def holds(self, tile: Index) -> Index:
        return all_of(self.exists, *(at_least(tile, x) for x in self.firsts), *(at_least(x, tile) for x in self.lasts))


def busy_tiles(chain: Chain, is_busy: Index, size: int, together: int) -> TileRun | None:
    """A run that has each tile in which a column `is_busy` for one of a group of rows. None if that is all the tiles.

    It is convex and ignores where the rows and columns end, since each case would be in every statement's domain.
    """
    rows, around = chain.rows, outer_names(chain.outer)
    grouped = [name for name in rows if name in is_busy.variables][-1:]
    group = [index(name) // together if name in grouped else index(name) for name in (*around, *rows)]
    from_zero = all_of(*(at_least(index(name), 0) for name in (*rows, COLUMN)))
    to_tiles = to_map([*group, index(COLUMN) // size], None, [*around, *rows, COLUMN])
    busy, every = (chain.points(x, [*rows, COLUMN]).apply(to_tiles) for x in (all_of(from_zero, is_busy), from_zero))
    hull = isl.Set.from_basic_set(busy.coalesce().remove_divs().simple_hull()).gist(every.remove_divs())

    names = [f"@{n}" for n in range(len(group) + 1)]
    tile, at_row = names[-1], dict(zip(names, group, strict=False))
    exists, firsts, lasts = [FALSE] if busy.is_empty() else [], [], []
    for constraint in hull.simple_hull().get_constraints():
        slack = from_function(isl.PwAff.from_aff(constraint.get_aff()), names)
        for one in (slack, -slack) if constraint.is_equality() else (slack,):  # Each is at least 0.
            slope, rest = (one.slope(tile) or ZERO).constant, one.substitute({tile: 0}).substitute(at_row)
            if slope > 0:
                firsts.append(-(rest // slope))
            elif slope < 0:
                lasts.append(rest // -slope)
            else:
                exists.append(at_least(rest, 0))
    run = TileRun(all_of(*exists), firsts, lasts)
    left_out = chain.cells.subtract(chain.points(run.holds(index(COLUMN) // size), [*rows, COLUMN]))
    return None if chain.has_column == TRUE and chain.state.sizes.given(left_out).is_empty() else run


def mask_of(summary: Summary) -> Mask | None:
    chain, totals = summary.chain, summary.totals
    bodies = postorder([*(total.term for total in totals), *(member.body.value for member in chain.members)])
    if any(isinstance(node, Checked) for node in bodies):
        return None
    tests = index_tests([total.term for total in totals])
    if not 0 < len(tests) <= _MOST_TESTS:
        return None

    # A reference is finite, and 1 stands for any such value.
    references = {reference: constant(1, reference.dtype) for reference in summary.references}
    tables = {link.target for link in chain.tables}
    found: dict[tuple[tuple[Total, Expression], ...], Index] = {}
    for truths in product((False, True), repeat=len(tests)):
        known = references | {node: constant(truth, BOOL) for node, truth in zip(tests, truths, strict=True)}
        spoils = _spoils({total: rewrite(with_parts(total.term, known), _folded) for total in totals})
        if spoils is None or any(tables.intersection(loads_of(x)) or totals_in(x) for x in spoils.values()):
            continue
        holds = all_of(*(x if truth else negation(x) for x, truth in zip(tests.values(), truths, strict=True)))
        # Looking at an operand that has all the axes of the mask would cost as much as its terms.
        if all(not (holds.variables & set(chain.rows)) <= variables_of(x) for x in spoils.values()):
            key = tuple(spoils.items())
            found[key] = any_of(found.get(key, FALSE), holds)
    return next((Mask(is_idle, dict(spoils)) for spoils, is_idle in found.items()), None)


def _spoils(terms: Mapping[Total, Expression]) -> dict[Total, Expression] | None:
    """If each term is neutral, or zero times some factors: for the latter, the test that one of those is not finite."""
    spoils = {}
    for total, term in terms.items():
        if term is total.operator.neutral:
            continue
        factors = _factors(term)
        if total.operation != "add" or not any(isinstance(x, Constant) and x.value == 0 for x in factors):
            return None
        risky = [x for x in factors if is_float(x.dtype) and not (isinstance(x, Constant) and np.isfinite(x.value))]
        if risky:
            is_finite = reduce(lambda a, b: test("logical_and", a, b), (test("isfinite", x) for x in risky))
            spoils[total] = test("logical_not", is_finite)
    return spoils


def _factors(term: Expression) -> list[Expression]:
    match term:
        case Apply(_, "multiply", (left, right)):
            return [*_factors(left), *_factors(right)] if _has_zero(left) or _has_zero(right) else [term]
    return [term]


def _has_zero(term: Expression) -> bool:
    match term:
        case Apply(_, "multiply", (left, right)):
            return _has_zero(left) or _has_zero(right)
    return isinstance(term, Constant) and bool(term.value == 0)


def _folded(node: Expression) -> Expression:
    match node:
        case Apply(_, "where", (Constant() as condition, then, otherwise)):
            return then if condition.value else otherwise
        case Apply(_, "logical_and" | "bitwise_and", operands) if constant(False, BOOL) in operands:
            return constant(False, BOOL)
        case Apply(_, "logical_or" | "bitwise_or", operands) if constant(True, BOOL) in operands:
            return constant(True, BOOL)
        case Apply(dtype, name, operands) if all(isinstance(x, Constant) for x in operands):
            with np.errstate(all="ignore"):
                return constant(applied(name, dtype, [x.value for x in operands if isinstance(x, Constant)]), dtype)
    return node


def index_tests(roots: list[Expression], column: str = COLUMN) -> dict[Expression, Index]:
    """The largest conditions under `roots` that are affine in the column and the other indices."""
    known: dict[Expression, Index] = {}
    for node in postorder(roots):
        if (value := _as_index(node, known)) is not None and value.is_affine:
            known[node] = value
    beside = [*roots, *(child for node in postorder(roots, known.__contains__) for child in node.children)]
    return {x: known[x] for x in beside if x in known and x.dtype == BOOL and column in known[x].variables}


def _as_index(node: Expression, known: Mapping[Expression, Index]) -> Index | None:
    """Only int64 counts, in which no index wraps."""
    if node.dtype not in (BOOL, INT64):
        return None
    if isinstance(node, IndexValue):
        return node.value
    if isinstance(node, Constant):
        return index(int(node.value)) if abs(int(node.value)) < 2**31 else None
    if not isinstance(node, Apply) or not all(operand in known for operand in node.operands):
        return None
    a, b = known[node.operands[0]], known[node.operands[-1]]
    if node.operands[-1].dtype == BOOL:
        match node.operation:
            case "logical_and" | "bitwise_and":
                return all_of(a, b)
            case "logical_or" | "bitwise_or":
                return any_of(a, b)
            case "logical_not" | "invert":
                return negation(a)
            case "where":
                return any_of(all_of(a, known[node.operands[1]]), all_of(negation(a), b))
        return None
    match node.operation:
        case "floor_divide" | "remainder" if b.is_constant and b.constant > 0:
            return a // b if node.operation == "floor_divide" else a % b
        case "where":
            return select(a, known[node.operands[1]], b)
    values = {
        "add": a + b, "subtract": a - b, "multiply": a * b, "negative": -a, "absolute": maximum(a, -a),
        "maximum": maximum(a, b), "minimum": minimum(a, b), "less": less(a, b), "greater": less(b, a),
        "less_equal": at_least(b, a), "greater_equal": at_least(a, b), "equal": equal(a, b),
        "not_equal": negation(equal(a, b)),
    }  # fmt: skip
    return values.get(node.operation)
