"""The algebra that a step may rely on, and the check that it applies. `model/rewrite.py` says what each one assumes."""

from collections.abc import Sequence
from dataclasses import replace

import islpy as isl
import numpy as np

from polysched.analysis.accesses import touch
from polysched.analysis.folds import Operator, Update, converted, update_anywhere
from polysched.analysis.searches import as_reductions
from polysched.analysis.spans import outer_names
from polysched.errors import InternalError
from polysched.model.affine import to_sizes
from polysched.model.arithmetic.accumulators import is_unbounded
from polysched.model.dtypes import ACCUMULATORS, FLOAT32, HALVES, DType, is_complex, is_float, part_type
from polysched.model.expressions import Apply, Element, Expression, rewrite, variables_of
from polysched.model.index import Index, at_least, equal, index
from polysched.model.rewrite import Algebra, Associative, TwoReductions, Wider
from polysched.model.state import State
from polysched.model.statements import Assign, Statement
from polysched.model.tree import Place
from polysched.passes.proof.window import Window
from polysched.polyhedra.names import escape
from polysched.polyhedra.sets import IN, PARAM, SET, nearest, val


class Arithmetic:
    """What `Associative` and `Wider` let the proof take as equal. `folds` are the statements whose order is free."""

    def __init__(self, window: Window, assumed: Sequence[Algebra]) -> None:
        self._operators = {x: one.operator for one in assumed if isinstance(one, Associative) for x in one.statements}
        self._narrow = {array: one.dtype for one in assumed if isinstance(one, Wider) for array in one.arrays}
        for array, dtype in self._narrow.items():
            if not _holds(window.new.arrays[array].dtype, dtype):
                raise InternalError(f"{array} is narrower than the values that it is to hold")
        self.old_folds, self.new_folds = (self._folds(state) for state in (window.old, window.new))

    def _folds(self, state: State) -> frozenset[str]:
        updates = {name: fold_of(state.statements[name]) for name in self._operators if name in state.statements}
        for name, update in updates.items():
            if update and update.operator.name != self._operators[name]:
                raise InternalError(f"{name} does not fold by {self._operators[name]}")
        return frozenset(name for name, update in updates.items() if update)

    def values(self, new: Statement, old: Statement) -> list[tuple[Expression, Expression]]:
        """The parts of two assignments that must be equal, for one to stand for the other."""
        assert isinstance(new.body, Assign) and isinstance(old.body, Assign)
        is_fold, is_wide = new.name in self.new_folds, new.body.target.array in self._narrow
        if is_fold != (old.name in self.old_folds):
            raise InternalError(f"{new.name} and {old.name} are not both folds")
        if not is_fold and not is_wide:
            return [(new.body.value, old.body.value)]
        if not _holds(self._narrow.get(new.body.target.array, new.body.target.dtype), old.body.target.dtype):
            raise InternalError(f"{new.name} keeps less than {old.name} did")
        now, was = fold_of(new), fold_of(old)
        if now is None or was is None:
            return [(new.body.value, converted(old.body.value, new.body.target.dtype))]
        was = was.widened() if was.operator != now.operator and is_wide else was
        if was.operator != now.operator:
            raise InternalError(f"{new.name} has another operator than {old.name}")
        return [(now.term, was.term), *([] if is_fold else [(new.body.target, old.body.target)])]

    def unconverted(self, node: Expression, into: str | None = None) -> Expression:
        """`node` without the conversions of a value that comes from a wider array, or goes `into` one."""
        inner, passed = node, []
        while isinstance(inner, Apply) and (inner.operation == "cast" or is_unbounded(inner)):
            passed.append(inner.dtype)
            inner = inner.operands[0]
        if isinstance(inner, Element) and inner.array in self._narrow:
            dtype = self._narrow[inner.array]
        elif into in self._narrow:
            dtype = inner.dtype
        else:
            return node
        return inner if all(_holds(one, dtype) for one in passed) else node

    def terms(self, statement: str, node: Expression) -> Sequence[Expression] | None:
        """What the statement's fold joins in `node`: two values, or none if it is the neutral one."""
        if statement not in self._operators:
            return None
        operator = Operator(self._operators[statement], node.dtype)
        if node is operator.neutral:
            return ()
        if len(node.children) < 2:
            return None
        first, second = node.children[-2:]
        return (first, second) if node in (operator(first, second), operator(second, first)) else None


def _holds(wide: DType, dtype: DType) -> bool:
    if is_complex(wide) or is_complex(dtype):
        return is_complex(wide) == is_complex(dtype) and _holds(part_type(wide), part_type(dtype))
    if wide in ACCUMULATORS or dtype in ACCUMULATORS:
        return wide == dtype or is_float(dtype)
    return bool(np.can_cast(dtype, wide)) and is_float(wide) == is_float(dtype)


def fold_of(statement: Statement) -> Update | None:
    """The statement's update. That of a half may be spelt out in float32, as `Operator.into` does it."""
    body = statement.body
    if (update := update_anywhere(body)) or not isinstance(body, Assign) or body.target.dtype not in HALVES:
        return update
    wide, read = replace(body.target, dtype=FLOAT32), converted(body.target, FLOAT32)
    if not body.value.children or body.value is not converted(value := body.value.children[0], body.target.dtype):
        return None
    return update_anywhere(Assign(wide, rewrite(value, lambda node: wide if node is read else node)))


def at_some_sizes(window: Window, least: int) -> isl.Set:
    """For `AnySizes`: fix each size that makes the subscript of a write opaque. Returns the condition that they are."""
    state, names = window.new, set[str]()
    for _, write in (pair for pairs in (*window.old.writes.values(), *state.writes.values()) for pair in pairs):
        for subscript in write.element.subscripts if write.element else ():
            if isinstance(subscript, Index) and not subscript.is_affine:
                names |= state.sizes.expand(subscript).variables | subscript.variables
    values, fixed = dict[str, Index](), state.sizes.context
    for name in (name for name in state.sizes.symbols if name in names):
        fixed = fixed.intersect(to_sizes(at_least(index(name), 0)))
        position = fixed.find_dim_by_name(PARAM, escape(name))
        possible = isl.Set.from_params(fixed).move_dims(SET, 0, PARAM, position, 1)
        values[name] = index(nearest(possible, 0, least + 2 * len(values)))
        fixed = fixed.fix_val(PARAM, position, val(values[name].constant))
    for name, definition in state.sizes.derived if values else ():
        if (value := definition.substitute(values)).is_affine:
            fixed = fixed.intersect(to_sizes(equal(index(name), value)))
        if value.is_constant:
            values[name] = value
    if fixed.is_empty():
        raise InternalError(f"found no sizes at which to prove the step; tried {values}")
    if values:
        window.old, window.new = (_substituted(one, values) for one in (window.old, window.new))
    return fixed


def _substituted(state: State, values: dict[str, Index]) -> State:
    return replace(state, statements={name: old.substituted(values) for name, old in state.statements.items()})


def check_two_reductions(before: State, after: State, window: Window, assumed: TwoReductions) -> None:
    """Raise unless `after` is `before` with the reductions, statement for statement, in place of the search."""
    loop = before.loop(assumed.loop)
    first, *_ = searching = before.places_under(loop)
    (variable,), start = outer_names([loop]), before.places.index(first)
    rows = as_reductions(before, loop, lambda _, purpose, __: assumed.temporaries[purpose])
    places = after.places[start : start + len(rows)]

    others = [place.leaf for place in before.places if place not in searching]
    is_local = others == [place.leaf for place in after.places if place not in places] and all(
        name in window.unmoved and statement is window.old.statements[name]
        for name, statement in window.new.statements.items()
        if name not in {place.leaf.statement for place in places}
    )
    if not is_local or len(places) != len(rows):
        raise InternalError(f"the reductions are not all that has taken the place of {loop.name}")

    own_loops: dict[object, int | None] = {}
    for row, place in zip(rows, places, strict=True):
        statement = after.statements[place.leaf.statement]
        loops = first.loops[:-1] if row.loop is None else first.loops
        in_loops = statement.substituted(dict(zip(statement.iterators, map(index, outer_names(loops)), strict=False)))
        is_placed = [x.name for x in place.loops[: len(first.loops) - 1]] == [x.name for x in first.loops[:-1]]
        is_placed &= own_loops.setdefault(place.loops[len(first.loops) - 1 :], row.loop) == row.loop
        if not is_placed or in_loops.body != row.body or not _runs_through(place, first.times(loops).range()):
            raise InternalError(f"{statement.name} is not the step {row.purpose!r} of the search in {loop.name}")
        write = touch(statement, statement.accesses[-1], after.arrays[row.body.target.array]).relation
        if row.purpose == "term" and not write.is_injective():
            raise InternalError(f"{statement.name} does not keep every term of the search in {loop.name}")
    steady = (element for purpose, element in assumed.temporaries.items() if purpose != "terms")
    if len(own_loops) != 3 or any(variable in variables_of(element) for element in steady):
        raise InternalError(f"the search in {loop.name} has not become two reductions")


def _runs_through(place: Place, points: isl.Set) -> bool:
    """Whether the leaf's instances are `points`, in their order."""
    times = place.times(place.loops).reset_tuple_id(IN)
    return times.dim(IN) == points.dim(SET) and times.is_equal(points.identity())
