"""Copy what many tiles of sums read into a dense panel, which stays in the first cache."""

from dataclasses import replace
from math import inf

from polysched.analysis.spans import without
from polysched.lower.cpu.local_buffers import Local
from polysched.lower.cpu.nest import Loops
from polysched.lower.lowered import Item, SerialLoop, Work, box
from polysched.model.arrays import Array, dense_strides
from polysched.model.expressions import Checked, Element, Expression, constant, postorder, variables_of
from polysched.model.index import ONE, Index, index
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, Place, chain
from polysched.polyhedra.names import fresh

MOST_PANEL_BYTES, VECTOR_BYTES = 1 << 15, 64


def pack(loops: Loops) -> dict[str, Local]:
    """Give panels to each nest of this form, in `loops.works` and `loops.preludes`:

        for rows                                for k, for j
          for k, and any more terms               panel[k, j] = f(B[j, k])
            for i                       ->      for rows, for k, for i, for j
              for j                               C[rows + i, j] += A[rows + i, k] * panel[k, j]
                C[rows + i, j] += A[rows + i, k] * f(B[j, k])

    A panel holds any part of the value that moves with `j`, and with neither `rows` nor `i`. Its rows are whole
    vectors, with zeros past the end of `j`.
    """
    found: dict[str, Local] = {}
    for place in loops.works:
        if rows := _rows(loops, place):
            _pack(loops, place, rows, found)
    return found


def _rows(loops: Loops, place: Place) -> Loop | None:
    body = loops.works[place].bodies[0]
    assert isinstance(body, Assign)
    moving = variables_of(body.target)
    outer = [loop for loop in place.loops[:-2] if not moving.isdisjoint(loops.of([loop]))]
    if not outer or any(isinstance(node, Checked) for node in postorder([body.target, body.value])):
        return None
    nest = chain(outer[-1])
    is_plain = all(len(loop.dims) == 1 for loop in nest) and not any(loop.binding for loop in nest[1:])
    is_tile = len(nest) > 3 and isinstance(nest[-1].child, Leaf) and moving >= set(loops.of(nest[-2:]))
    return nest[0] if is_plain and is_tile else None


def _pack(loops: Loops, place: Place, top: Loop, found: dict[str, Local]) -> None:
    state, work = loops.state, loops.works[place]
    body, (rows, *terms, i, j) = work.bodies[0], loops.of(chain(top))
    assert isinstance(body, Assign)
    used = without(work.where, [rows, i]).coalesce()
    ranges = Ranges.of_sizes(state.sizes.given(used))
    bounds = ranges.bounds
    if ranges.divisors[j] != 1 or any(bounds[name][0] != 0 or bounds[name][1] == inf for name in (*terms, j)):
        return
    *depths, columns = (int(bounds[name][1]) + 1 for name in (*terms, j))
    lanes = VECTOR_BYTES // body.target.dtype.itemsize
    width = -(-columns // lanes) * lanes
    shape, above = tuple(map(index, (*depths, width))), tuple(loops.of(place.loops_above(top)))
    padded = without(used, [j]).intersect(box([(j, width)]))
    panels: dict[Expression, Expression] = {}
    for part in _shared_parts(loops, body, j, {rows, i}):
        name, dtype = fresh(f"{_elements(part)[0].array}.panel", {*state.arrays, *found}), part.dtype
        array = Array(name, dtype, shape, dense_strides(shape), "temporary", scope="register")
        if array.bytes > MOST_PANEL_BYTES:
            continue
        found[name] = Local(array, above)
        own = panels[part] = Element(dtype, name, tuple(map(index, (*terms, j))))
        order = [*terms, j] if all(_lies_along(loops, x, j) for x in _elements(part)) else [j, *terms]
        fill = _nest(order, Work((Assign(own, part),), used))
        clear = _nest([*terms, j], Work((Assign(own, constant(0, dtype)),), padded))
        loops.preludes.setdefault(top, []).extend([fill] if padded.is_subset(used) else [clear, fill])
    new = dict(panels)
    for node in postorder([body.value], new.__contains__):
        new[node] = node.rebuilt(new.__getitem__, lambda same: same)
    loops.works[place] = replace(work, bodies=(Assign(body.target, new[body.value]),))


def _shared_parts(loops: Loops, body: Assign, j: str, others: set[str]) -> list[Expression]:
    """The largest expressions that load along `j`, the same for all of `others`, from arrays that do not change."""
    arrays = loops.state.arrays

    def is_shared(node: Expression) -> bool:
        steady = all(arrays[x.array].storage != arrays[body.target.array].storage for x in _elements(node))
        return steady and others.isdisjoint(variables_of(node))

    users = postorder([body.value], is_shared)
    parts = dict.fromkeys(child for user in users for child in user.children if child not in users)
    return [part for part in parts if any(j in variables_of(x) for x in _elements(part))]


def _elements(root: Expression) -> list[Element]:
    return [node for node in postorder([root]) if isinstance(node, Element)]


def _lies_along(loops: Loops, element: Element, variable: str) -> bool:
    strides = loops.state.arrays[element.array].strides
    pairs = zip(element.subscripts, strides, strict=True)
    return all(stride in (ONE, -ONE) for s, stride in pairs if isinstance(s, Index) and variable in s.variables)


def _nest(variables: list[str], item: Item) -> Item:
    for variable in reversed(variables):
        item = SerialLoop(variable, (item,))
    return item
