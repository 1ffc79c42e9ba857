"""Spell a read of one element of a row as a fold over that row, so that it can share a pass with other folds.

    for i                               for i: at[i] = label[i]
      y[i] = t[i, label[i]]     ->      for i: picked[i] = -0.0;  for j: picked[i] += t[i, j] if j == at[i] else -0.0
                                        for i: y[i] = picked[i]

Exactly one term is not neutral, so the sum has that element's bits in any order.
"""

from dataclasses import replace

from polysched.analysis.exits import is_endless
from polysched.analysis.expansions import Expansion, Line, points_of
from polysched.analysis.folds import Operator
from polysched.analysis.spans import fixed_span, in_loops, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.dtypes import ACCUMULATORS, BOOL, INT64, DType, is_complex
from polysched.model.expressions import Element, IndexValue, loads_of, subscript_value, test, where, with_parts
from polysched.model.index import TRUE, index
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Place, chain
from polysched.polyhedra.sets import axis as values_along

_ALONG = "@along"


def picks(state: State, top: Loop, array: str, axis: int) -> Expansion:
    """What takes the place of `top`, a perfect nest around one statement that reads one element of `array`."""
    (place, *others), expansion = state.places_under(top), Expansion(state, top)
    statement = state.statements[place.leaf.statement]
    if others or place.loops[-1] is not chain(top)[-1] or not all(map(_is_plain, place.loops)):
        raise IllegalSchedule(f"needs plain serial loops around one statement, unlike {top.name}")
    if any(is_endless(state, loop) for loop in place.loops):
        raise IllegalSchedule(f"needs a bound on the loops around {statement.name}, to keep an element for each turn")
    body = statement.substituted(in_loops(state, place)).body
    reads = [load for load in loads_of(body.value) if load.array == array] if isinstance(body, Assign) else []
    if not isinstance(body, Assign) or len(reads) != 1 or reads[0].guard != TRUE:
        raise IllegalSchedule(f"needs {statement.name} to read one element of {array}, with no guard", array=array)
    (read,), written = reads, state.arrays[body.target.array].storage
    if any(state.arrays[load.array].storage == written for load in loads_of(read)):
        raise IllegalSchedule(f"needs {statement.name} not to write what it picks from, or picks by", array=array)
    if is_complex(read.dtype) or read.dtype in (BOOL, *ACCUMULATORS) or axis >= len(read.subscripts):
        raise IllegalSchedule(f"needs real numbers in {array}, along an axis {axis}", array=array)

    at = _for_each_iteration(expansion, place, f"{array}_at", INT64)
    picked = _for_each_iteration(expansion, place, f"{array}_picked", read.dtype)
    total = Operator("add", read.dtype)
    candidate = replace(read, subscripts=(*read.subscripts[:axis], index(_ALONG), *read.subscripts[axis + 1 :]))
    term = where(test("equal", IndexValue(INT64, index(_ALONG)), at), candidate, total.neutral)

    def line(purpose: str, assignment: Assign) -> Line:
        return Line(purpose, assignment, (place,), tuple(place.loops))

    fold = replace(line("pick", total.into(picked, term)), axes=((_ALONG, state.arrays[array].shape[axis]),))
    rest = replace(line("rest", Assign(body.target, with_parts(body.value, {read: picked}))), run=statement.run)
    expansion.nests += [
        ("place", [line("place", Assign(at, subscript_value(read.subscripts[axis])))]),
        ("pick", [line("start", Assign(picked, total.neutral)), fold]),
        ("rest", [rest]),
    ]
    return expansion


def _is_plain(loop: Loop) -> bool:
    return loop.is_serial and len(loop.dims) == 1


def _for_each_iteration(expansion: Expansion, place: Place, name: str, dtype: DType) -> Element:
    """An element of a new temporary, which has one for each iteration of the leaf's loops."""
    points, names = points_of([place], place.loops), outer_names(place.loops)
    spans = [fixed_span(values_along(points, n), expansion.sizes.names) for n in range(len(names))]
    array = expansion.array(name, dtype, [span.extent for span in spans])
    return Element(dtype, array.name, tuple(span.position(index(x)) for span, x in zip(spans, names, strict=True)))
