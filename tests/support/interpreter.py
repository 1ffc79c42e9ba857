"""A plain-Python reference for a `State`: every instance in the tree's order, on NumPy scalars.

It shares nothing with the code generator, and ignores bindings and marks. Each half-precision operation is rounded, as
in NumPy.
"""

import math
import re

import numpy as np
from numpy.lib.stride_tricks import as_strided

from polysched.errors import DataError
from polysched.model.affine import size_names
from polysched.model.dtypes import BOOL, HALVES, is_float
from polysched.model.expressions import Apply, Checked, Constant, Element, IndexValue, Scalar, postorder
from polysched.model.index import Index
from polysched.model.signature import (
    ArrayParameter,
    ArrayResult,
    ConstantResult,
    Results,
    ScalarParameter,
    SizeParameter,
    SizeResult,
)
from polysched.model.statements import Assign, Barrier
from polysched.model.tree import Loop
from polysched.polyhedra.context import locked
from polysched.polyhedra.sets import PARAM, val

_NOT_UFUNCS = {
    "cast": lambda x: x,
    "where": lambda condition, x, y: x if condition else y,
    "erf": math.erf,
    "erfc": math.erfc,
    "modf_fraction": lambda x: np.modf(x)[0],
    "frexp_mantissa": lambda x: np.frexp(x)[0],
    "frexp_exponent": lambda x: np.frexp(x)[1],
}


def interpret(state, /, *args, **kwargs):
    """Run `state` on NumPy arguments, writing to them as the function would, and return what it would."""
    arrays, scalars, sizes = _bind(state, args, kwargs)
    for name, array in state.arrays.items():
        if name not in arrays:
            arrays[name] = _poisoned(array, sizes)
    machine = _Machine(arrays, scalars)
    with np.errstate(all="ignore"):
        for name, point in instance_order(state, sizes):
            statement = state.statements[name]
            machine.run(statement, sizes | dict(zip(statement.iterators, point, strict=True)))
    return _result(state.signature.result, arrays, sizes)


@locked
def instance_order(state, sizes):
    """`(statement name, point)` for every instance, in the tree's order. `sizes` needs only the symbols."""
    sizes = state.sizes.complete(sizes)
    timed = []
    for place in state.places:
        rank = len(state.statements[place.leaf.statement].iterators)
        for row in _points(place.times(place.loops).wrap(), sizes):
            digits, time = iter(row[rank:]), []
            for node, position in place.path:
                time += [next(digits) for _ in node.digits] if isinstance(node, Loop) else [position]
            timed.append((time, row[:rank], place.leaf.statement))
    return [(name, point) for _, point, name in sorted(timed)]


def _points(points, sizes):
    names = size_names(points.get_space())
    for position, name in enumerate(names):
        points = points.fix_val(PARAM, position, val(sizes[name]))
    points = points.project_out(PARAM, 0, len(names)).flatten().reset_tuple_id()
    texts = []
    # A point's text is quicker to read than its coordinates, and `str` cannot raise inside isl's callback.
    points.foreach_point(lambda point: texts.append(str(point)))
    return [tuple(map(int, re.findall(r"(?<![\w'])-?\d+", text))) for text in texts]


def _bind(state, args, kwargs):
    parameters = state.signature.parameters
    assert len(args) <= len(parameters), "too many arguments"
    given = dict(state.signature.defaults) | dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
    arrays, scalars, claims = {}, {}, []
    for parameter in parameters:
        value = given[parameter.name]
        match parameter:
            case ArrayParameter(_, name):
                array = state.arrays[name]
                value = arrays[name] = np.asarray(value)
                assert value.dtype == array.dtype, f"{array} was given {value.dtype}"
                claims += [(*pair, True) for pair in zip(array.shape, value.shape, strict=True)]
                for stride, step, extent in zip(array.strides, value.strides, value.shape, strict=True):
                    claims.append((stride, step // value.itemsize, extent > 1 and value.size > 0))
            case SizeParameter(_, size):
                claims.append((size, int(value), True))
            case ScalarParameter(name, dtype):
                scalars[name] = np.asarray(value).astype(dtype)[()]
    # The stride of an axis with one element means nothing, so it gives way to any other claim on its symbol.
    symbols = {size.atom: n for size, n, _ in sorted(claims, key=lambda c: c[2]) if size.atom in state.sizes.symbols}
    sizes = state.sizes.complete(symbols)
    for size, found, matters in claims:
        assert not matters or size.evaluate(sizes) == found, f"{size} was given {found}, with sizes {sizes}"
    return arrays, scalars, sizes


def _poisoned(array, sizes):
    shape, strides = ([n.evaluate(sizes) for n in part] for part in (array.shape, array.strides))
    length = 1 + sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True))
    poison = np.nan if is_float(array.dtype) else True if array.dtype == BOOL else np.iinfo(array.dtype).max // 3
    return _view(np.full(length, poison, array.dtype), 0, shape, strides)


def _view(base, offset, shape, strides):
    start = as_strided(base, (2,), (offset * base.itemsize,))[1:]
    return as_strided(start, shape, [stride * base.itemsize for stride in strides])


class _Machine:
    def __init__(self, arrays, scalars):
        self.arrays = arrays
        self.scalars = scalars
        self.nodes = {}

    def run(self, statement, variables):
        body = statement.body
        if isinstance(body, Barrier):
            return
        assert isinstance(body, Assign), f"{statement.name} is opaque C, which only a compiler can run"
        if statement not in self.nodes:
            assert body.target.dtype == body.value.dtype, f"{statement.name} assigns another dtype"
            self.nodes[statement] = postorder([*body.target.children, body.value])
        values = {}
        for node in self.nodes[statement]:
            values[node] = self.value(node, values, variables)
        if (at := self.locate(body.target, values, variables)) is not None:
            self.arrays[body.target.array][at] = values[body.value]

    def value(self, node, values, variables):
        match node:
            case Element():
                at = self.locate(node, values, variables)
                return node.dtype.type(0) if at is None else self.arrays[node.array][at]
            case Apply():
                return _apply(node, [values[operand] for operand in node.operands])
            case Constant():
                return node.value
            case Scalar():
                return _cast(self.scalars[node.name], node.dtype)
            case IndexValue():
                return _cast(node.value.evaluate(variables), node.dtype)
            case Checked():
                if not values[node.valid]:
                    raise DataError(node.message)
                return values[node.value]
        raise TypeError(node)

    def locate(self, element, values, variables):
        if not element.guard.evaluate(variables):
            return None
        array = self.arrays[element.array]
        assert array.dtype == element.dtype, f"{element.array} holds {array.dtype}, not {element.dtype}"
        at = tuple(int(s.evaluate(variables) if isinstance(s, Index) else values[s]) for s in element.subscripts)
        inside = all(0 <= n < extent for n, extent in zip(at, array.shape, strict=True))
        assert inside, f"{element.array}{list(at)} is outside {array.shape}, at {variables}"
        return at


def _apply(node, operands):
    if node.operation in _NOT_UFUNCS:
        return _cast(_NOT_UFUNCS[node.operation](*operands), node.dtype)
    result = getattr(np, node.operation)(*operands)
    # ml_dtypes lacks some bfloat16 loops, and NumPy then answers in float32.
    assert result.dtype == node.dtype or node.dtype in HALVES, f"{node.operation} is {result.dtype}, not {node.dtype}"
    return _cast(result, node.dtype)


def _cast(value, dtype):
    return value if type(value) is dtype.type else np.asarray(value).astype(dtype)[()]


def _result(result, arrays, sizes):
    match result:
        case ArrayResult(name, shape, strides, offset, scalar):
            array = arrays[name]
            if shape is not None:
                shape, strides = ([n.evaluate(sizes) for n in part] for part in (shape, strides))
                array = _view(array, 0 if offset is None else offset.evaluate(sizes), shape, strides)
            return array[()] if scalar else array
        case SizeResult(value):
            return value.evaluate(sizes)
        case ConstantResult(value):
            return value
        case Results(kind, items, keys):
            values = [_result(item, arrays, sizes) for item in items]
            return (
                dict(zip(keys, values, strict=True)) if kind == "dict" else {"tuple": tuple, "list": list}[kind](values)
            )
    raise TypeError(result)
