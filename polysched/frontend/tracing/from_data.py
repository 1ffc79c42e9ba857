"""Integers from data as bounds and extents: each becomes a data size, with the best static bounds that can be found."""

from collections.abc import Callable
from typing import Any

import numpy as np

from polysched.analysis.intervals import integer_limits
from polysched.errors import Unsupported
from polysched.frontend.limits import MAX_ITERATIONS
from polysched.frontend.tracing.builders import cast
from polysched.frontend.tracing.conversions import read
from polysched.frontend.tracing.data_sizes import DataSize, DataSizes
from polysched.frontend.tracing.dtype_rules import dtype_of
from polysched.frontend.tracing.facts import ROOT, Facts, NeedsSizes
from polysched.frontend.tracing.handlers import handles
from polysched.frontend.tracing.int_bounds import LONGEST, resolved_bound
from polysched.frontend.tracing.intervals import interval
from polysched.frontend.tracing.queries import is_python_number
from polysched.frontend.tracing.recorder import Recorder, Shape, backward_slice, by_axis
from polysched.frontend.tracing.tracers import AS_INDEX, WITHOUT_DATA, Size, Tensor, as_index
from polysched.frontend.tracing.value_numbers import numbered
from polysched.model.arithmetic.wide import INT64_MAX
from polysched.model.dtypes import INT64, UINT64
from polysched.model.expressions import (
    Apply,
    Checked,
    Constant,
    Element,
    Expression,
    IndexValue,
    Scalar,
    apply,
    choice_by_index,
    constant,
    postorder,
    rewrite,
    substitute,
    variables_of,
    where,
)
from polysched.model.index import TRUE, ZERO, Index, all_of, at_least, index, maximum, minimum, product, total

# A bound that follows from dtypes and constants alone is of use up to this. An array may take that many elements.
MOST_BY_TYPE = 2**16
# A longer loop is not unrolled for the sake of static bounds, unless an array needs them.
_FEW_ITERATIONS = 32
_ARITHMETIC: dict[str, Callable[..., Index]] = {
    "add": Index.__add__, "subtract": Index.__sub__, "multiply": Index.__mul__, "negative": Index.__neg__,
    "floor_divide": Index.__floordiv__, "remainder": Index.__mod__, "minimum": minimum, "maximum": maximum,
    "cast": index,
}  # fmt: skip


def note_count(value: Tensor) -> None:
    """If only scalar arguments go into a count, a trace that is refused may hold their values."""
    recorder = value.recorder
    nodes = postorder([recorder.inlined(value.at())])
    if recorder.count_with is not None and not any(isinstance(node, Element) for node in nodes):
        recorder.count_with({node.name for node in nodes if isinstance(node, Scalar) and node.dtype.kind not in "iub"})


def without_data(value: Any) -> Any:
    """`value`, as a `Size` if it is an integer that NumPy computes from sizes and integer arguments alone."""
    if isinstance(value, Tensor) and value.wide:
        note_count(value.wide.low)
    if not isinstance(value, Tensor) or value.ndim or value.dtype.kind not in "iu" or value.cases or value.wide:
        return value
    recorder = value.recorder
    if (known := value.position() or _from_sizes(recorder, _written_out(recorder, value.at()))) is not None:
        return Size(recorder, known)
    note_count(value)
    # With its sizes fixed, Python computes a bound such as `int(n ** 0.5)`, and the program stays affine.
    written_out = recorder.inlined(value.at())
    sizes = total(map(index, variables_of(written_out)))
    is_data = any(isinstance(node, Element | Scalar) for node in postorder([written_out]))
    if not is_data and not recorder.facts.varies(sizes):
        recorder.facts.specialise(sizes, "a bound that is not affine")
    return value


handles(WITHOUT_DATA)(lambda recorder, value: without_data(value))


def _written_out(recorder: Recorder, value: Expression, depth: int = 8) -> Expression:
    """`value` with its scalars written out, and the elements of arrays that still hold what they were made with."""

    def load(node: Expression) -> Expression:
        if not isinstance(node, Element) or node.guard != TRUE or not depth:
            return node
        storage, point = recorder.storage[node.array], [at for at in node.subscripts if isinstance(at, Index)]
        if storage.value is None or storage.scope.loops != recorder.facts.scope.loops or not storage.extents:
            return node
        if len(point) < len(node.subscripts) or not all(at.is_constant for at in point):
            return node
        return _written_out(recorder, substitute(storage.value, by_axis(point)), depth - 1)

    def chosen(node: Expression) -> Expression:
        choice = choice_by_index(node)
        return node if choice is None else where(*choice)

    return rewrite(rewrite(recorder.inlined(value), load), chosen)


def prefer_unrolling(recorder: Recorder, since: int, count: Index) -> None:
    """Refuse the short loop from operation `since` on if it has a data size that would be static once it is unrolled.

    That is one which no argument's value goes into, such as the width of a stage that doubles in each iteration.
    """
    facts, iterations = recorder.facts, recorder.facts.example(count)
    if not facts.data_sizes or iterations is None or iterations > MAX_ITERATIONS:
        return
    made = [recorder.storage[key] for key in sorted(recorder.written_since(since))]
    extents = (extent for storage in made for extent in storage.extents)
    if iterations > _FEW_ITERATIONS and all(facts.data_sizes.bound(extent, upper=True) for extent in extents):
        return
    given = {key for key, storage in recorder.storage.items() if storage.is_argument}
    for operation in recorder.operations:
        if any(isinstance(node, Scalar) for node in operation.nodes):
            given.add(operation.target.array)
    for storage in made:
        if storage.key in facts.data_sizes and given.isdisjoint(backward_slice([storage.key], recorder.operations)):
            facts.specialise(count, "a bound that changes in a loop")
            raise Unsupported("a bound that is not affine")


def _from_sizes(recorder: Recorder, value: Expression) -> Index | None:
    facts, nodes = recorder.facts, postorder([value])
    for node in nodes:
        is_plain = node.operation in _ARITHMETIC if isinstance(node, Apply) else not isinstance(node, Element)
        if not is_plain or node.dtype.kind not in "iu" or node.dtype == UINT64:
            return None
    if arguments := frozenset(node.name for node in nodes if isinstance(node, Scalar)):
        if recorder.can_start_again:
            raise NeedsSizes(arguments)
        return None
    found: dict[Expression, Index] = {}
    for node in nodes:
        match node:
            case Constant():
                found[node] = index(int(node.value))
            case IndexValue():
                found[node] = node.value
            case Apply():
                found[node] = _ARITHMETIC[node.operation](*(found[operand] for operand in node.operands))
            case _:
                return None
        low, high = integer_limits(node.dtype)
        fits = all_of(at_least(found[node], low), at_least(high, found[node]))
        if node.dtype != INT64 and (facts.depends_on_data(fits) or not facts.require(f"an {node.dtype}", fits)):
            return None  # It may wrap.
    return found[value]


def is_from_data(value: Any) -> bool:
    """Whether data goes into an integer that has been through `without_data`."""
    if isinstance(value, Size):
        return bool(value.recorder.facts.data_sizes.among(value.value))
    return isinstance(value, Tensor)


def differ_by_data(a: Tensor, b: Tensor, data_chooses: bool) -> bool:
    """Whether two arrays are alike but for some extents, and data goes into those or chooses between the two."""
    facts = a.recorder.facts
    if (a.dtype, a.ndim) != (b.dtype, b.ndim):
        return False
    unequal = [pair for pair in zip(a.extents, b.extents, strict=True) if not facts.same(*pair)]
    return bool(unequal) and (data_chooses or all(facts.data_sizes.among(*pair) for pair in unequal))


def is_static(value: Any, use: str) -> bool:
    """Whether an integer that has been through `without_data` is affine in sizes and iterators, or can be made so."""
    if is_from_data(value):
        return False
    return not isinstance(value, Size) or value.recorder.facts.linear(as_index(value), use).is_affine


def integer(recorder: Recorder, value: Any) -> Expression:
    """What Python takes for an integer, as an int64."""
    if isinstance(value, Tensor) and value.ndim:
        raise TypeError("An array is no integer.")
    dtype = dtype_of(value)
    if dtype.kind not in ("iub" if is_python_number(value) else "iu"):
        raise TypeError(f"A value of type {dtype} is no integer.")
    if dtype == UINT64:
        return cast(apply("minimum", read(recorder, value, UINT64), constant(INT64_MAX, UINT64)), INT64)
    return read(recorder, value, INT64)


def data_size(
    recorder: Recorder, value: Expression, low: Index | None, high: Index | None, name: str, is_dense: bool = False
) -> Index:
    """The data size that is `value`, which lies between these bounds. In a branch that is not taken it is zero."""
    facts, key = recorder.facts, (recorder.facts.scope, numbered(recorder, value))
    if isinstance(known := recorder.recall(key), Index):
        return known
    span = interval(recorder, value)
    if low is None or (low.is_constant and low.constant < span.low):
        low = index(int(span.low)) if span.low >= -MOST_BY_TYPE else None
    if high is None or (high.is_constant and high.constant > span.high):
        high = index(int(span.high)) if span.high <= MOST_BY_TYPE else high
    taken = recorder.taken()
    storage = recorder.define(value if taken is None else where(taken, value, constant(0, INT64)))
    storage.name, storage.pinned, storage.immutable, storage.closed_form = name, True, True, None
    low, high = _static(facts, low, upper=False), _static(facts, high, upper=True)
    is_dense = high is not None and (is_dense or not facts.scope.loops)
    facts.data_sizes[storage.key] = DataSize(low, high, int(span.magnitude), recorder.file, recorder.line, is_dense)
    recorder.remember(key, index(storage.key))
    return index(storage.key)


def _static(facts: Facts, bound: Index | None, upper: bool) -> Index | None:
    """A bound in the form that a data size keeps: an affine function of sizes, without the cases that they rule out."""
    if bound is None or (bound := _in_any_iteration(facts, bound, upper)) is None:
        return None
    bound = facts.affine(facts.sizes.ranges.simplify(bound))
    is_vast = bound.is_constant and abs(bound.constant) > 2**31  # As `sys.maxsize` is, which stands for no bound.
    return bound if bound.is_affine and not is_vast else None


def _in_any_iteration(facts: Facts, bound: Index, upper: bool) -> Index | None:
    """An upper or a lower bound in terms of sizes alone."""
    variables = DataSizes(facts.data_sizes)
    for loop in facts.scope.loops:
        low, high = loop.span or (None, None)
        ends = low and variables.bound(low, False), high and variables.bound(high, True)
        variables[loop.iterator] = DataSize(*ends, LONGEST, None, None)
    return variables.bound(bound, upper)


def most_elements(recorder: Recorder, extents: Shape) -> Index | None:
    """How many elements an array with these extents can have, in terms of sizes alone."""
    lengths = [_in_any_iteration(recorder.facts, extent, upper=True) for extent in extents]
    with recorder.facts.inside(ROOT):
        known = [recorder.facts.greatest(length, ZERO) for length in lengths if length]
    return product(known) if len(known) == len(lengths) else None


def upper_bound(recorder: Recorder, value: Any) -> Index | None:
    """The most that an integer can be, if that follows from how it was made, as for `min(k, n)` or a count."""
    facts = recorder.facts
    found: dict[Expression, Index | None] = {}
    for node in postorder([root := recorder.inlined(integer(recorder, value))]):
        parts = [bound for child in node.children if (bound := found[child]) is not None]
        found[node] = None
        match node:
            case Constant() if node.dtype.kind in "iu":
                found[node] = index(int(node.value))
            case IndexValue() if node.dtype == INT64:
                found[node] = _in_any_iteration(facts, node.value, True)
            case Element():
                found[node] = recorder.storage[node.array].upper_bound
            case Checked():
                found[node] = found[node.value]
            case Apply(_, "cast", (source,)) if node.dtype.kind in "iu" and np.can_cast(source.dtype, node.dtype):
                found[node] = found[source]
            case Apply(_, "where", (Apply(_, "less", compared), a, b)) if compared == (a, b) and parts:
                found[node] = minimum(*parts)
            case Apply(_, "minimum") if parts:
                found[node] = minimum(*parts)
            case Apply(_, "maximum" | "where") if len(parts) == 2:
                found[node] = maximum(*parts)
            case Apply(_, "add", (a, b)) if len(parts) == 2 and _cannot_wrap(recorder, a, b):
                found[node] = parts[0] + parts[1]
            case Apply(_, "subtract", (a, Constant(value=less))) if len(parts) == 2 and _cannot_wrap(recorder, a):
                found[node] = parts[0] - int(less)
    if found[root] is None and isinstance(value, Tensor) and value.abs_bound is not None:
        bound = resolved_bound(facts, value.abs_bound)
        if bound.variables <= facts.extents and facts.typical(bound) < LONGEST and not _is_by_type(bound):
            return bound
    return found[root]


def _cannot_wrap(recorder: Recorder, *terms: Expression) -> bool:
    return all(term.dtype == INT64 and interval(recorder, term).low >= -LONGEST for term in terms)


def _is_by_type(bound: Index) -> bool:
    """Whether a bound has the range of a wide dtype in it, and so is far too large to be a capacity."""
    return any(factor > MOST_BY_TYPE for _, factor in bound.terms) or bound.constant >= 2**31 - 1


@handles(AS_INDEX)
def _as_index(recorder: Recorder, value: Tensor) -> Index:
    if isinstance(known := without_data(value), Size):
        return known.value
    return data_size(recorder, integer(recorder, value), None, upper_bound(recorder, value), "size")


def affine_extent(recorder: Recorder, extent: Index, low: Index | None = None) -> Index:
    """An extent that isl can hold. A product with a data size in it is a data size of its own."""
    facts = recorder.facts
    if extent.is_affine or not facts.data_sizes.among(extent):
        return facts.bound(extent, "an extent")
    is_dense = facts.data_sizes.are_dense(extent)
    return data_size(recorder, IndexValue(INT64, extent), low, extent, "count", is_dense)
