"""What a statement computes: a graph of typed operations on elements.

Nodes are interned, so equal expressions are one object and common subexpressions are shared. Nothing here recurses:
a chain of thousands of operations compares, hashes, pickles and rewrites like a short one.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar, cast

import numpy as np

from polysched.model.dtypes import BOOL, INT64, DType
from polysched.model.index import TRUE, ZERO, Index

# An operation has the name and meaning of a NumPy ufunc, on operands that are already cast to one of its loops.
UFUNCS = frozenset({
    "absolute", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "bitwise_and",
    "bitwise_count", "bitwise_or", "bitwise_xor", "cbrt", "ceil", "conjugate", "copysign", "cos", "cosh", "deg2rad",
    "degrees", "divide", "equal", "exp", "exp2", "expm1", "fabs", "float_power", "floor", "floor_divide", "fmax",
    "fmin", "fmod", "gcd", "greater", "greater_equal", "heaviside", "hypot", "invert", "isfinite", "isinf", "isnan",
    "lcm", "ldexp", "left_shift", "less", "less_equal", "log", "log10", "log1p", "log2", "logaddexp", "logaddexp2",
    "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "multiply", "negative",
    "nextafter", "not_equal", "positive", "power", "rad2deg", "radians", "reciprocal", "remainder", "right_shift",
    "rint", "sign", "signbit", "sin", "sinh", "spacing", "sqrt", "square", "subtract", "tan", "tanh", "trunc",
})  # fmt: skip

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")

# "cast" is `astype`, and "where" evaluates both sides. The last three are outputs of `modf` and `frexp`.
OPERATIONS = UFUNCS | {"cast", "where", "erf", "erfc", "modf_fraction", "frexp_mantissa", "frexp_exponent"}
# "view" keeps its operand's bits. "complex" joins a "real" and an "imag" part. For the last, see `complexes.py`.
OPERATIONS |= {"view", "complex", "real", "imag", "scalar_multiply"}
# "exp" of a float32 that only has to be as good as a half. A GPU may be off by 2^-16, and give 0 for a subnormal.
OPERATIONS |= {"rough_exp"}

# Lowering adds two: "unrounded" marks a product that may fuse with the sum that it goes into, and "fma" is the two.
# The host's printer adds "times", a product that the compiler cannot fuse.

_T = TypeVar("_T")


class _Interned(type):
    _nodes: ClassVar[weakref.WeakValueDictionary[tuple[object, ...], Any]] = weakref.WeakValueDictionary()
    _lock = threading.RLock()

    def __call__(cls: type[_T], *args: Any, **kwargs: Any) -> _T:
        node: Any = type.__call__(cls, *args, **kwargs)
        with _Interned._lock:
            shared: _T = _Interned._nodes.setdefault((cls, *vars(node).values()), node)
        return shared


# The thread that held the lock may not have come along.
os.register_at_fork(after_in_child=lambda: setattr(_Interned, "_lock", threading.RLock()))


@dataclass(frozen=True, eq=False, repr=False)
class Expression(metaclass=_Interned):
    dtype: DType

    @property
    def children(self) -> tuple[Expression, ...]:
        return ()

    def rebuilt(
        self, child: Callable[[Expression], Expression], change: Callable[[Index], Index] = lambda value: value
    ) -> Self:
        """This node with each child and each index replaced."""
        return type(self)(*[_mapped(value, child, change) for value in vars(self).values()])

    def __reduce__(self) -> tuple[Any, ...]:
        nodes = postorder([self])
        number = {node: _NodeNumber(n) for n, node in enumerate(nodes)}
        rows = [
            (type(node), [_mapped(value, number.__getitem__, lambda i: i) for value in vars(node).values()])
            for node in nodes
        ]
        return _from_rows, (rows,)


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Expression):
    """Held as bytes, which tell 0.0 from -0.0 and make a NaN equal to itself. Build one with `constant`."""

    bits: bytes

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]


@dataclass(frozen=True, eq=False, repr=False)
class Unspecified(Constant):
    """A zero that no result depends on, so a store of it may be left out. It fills an array past a length from data."""


@dataclass(frozen=True, eq=False, repr=False)
class Scalar(Expression):
    """A number given at the call, by the name of its parameter."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class IndexValue(Expression):
    """An expression of sizes and iterators, used as a number."""

    value: Index


@dataclass(frozen=True, eq=False, repr=False)
class Element(Expression):
    """An element of an array: a load, or the target of a statement.

    Every subscript is in bounds wherever `guard` holds. Where it does not, nothing is touched and a load gives zero.
    A subscript that depends on data is an int64 expression, which `Checked` has kept in bounds.
    """

    array: str
    subscripts: tuple[Index | Expression, ...]
    guard: Index = TRUE

    @property
    def children(self) -> tuple[Expression, ...]:
        return tuple(subscript for subscript in self.subscripts if isinstance(subscript, Expression))

    @property
    def indices(self) -> list[Index]:
        """The subscripts that do not depend on data."""
        return [subscript for subscript in self.subscripts if isinstance(subscript, Index)]

    @property
    def static_subscripts(self) -> list[Index]:
        """All subscripts, with 0 for each that depends on data."""
        return [subscript if isinstance(subscript, Index) else ZERO for subscript in self.subscripts]


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expression):
    """One of `OPERATIONS` or of `wide.WIDE_OPERATIONS`, rounded to its dtype."""

    operation: str
    operands: tuple[Expression, ...]

    @property
    def children(self) -> tuple[Expression, ...]:
        return self.operands


@dataclass(frozen=True, eq=False, repr=False)
class Checked(Expression):
    """`value` where `valid` holds. Elsewhere zero, and the next synchronisation raises `DataError(message)`."""

    value: Expression
    valid: Expression
    message: str

    @property
    def children(self) -> tuple[Expression, ...]:
        return self.value, self.valid


@dataclass(frozen=True, eq=False, repr=False)
class Reported(Checked):
    """A check for what Python raises, such as a division by zero. It guards nothing: `value` is harmless anyway."""


@dataclass(frozen=True, eq=False, repr=False)
class Shuffle(Expression):
    """`value` in another of `width` neighbouring threads. The whole warp evaluates it. Only `lower` makes these.

    That lane is this one's number "xor" `amount`, or "up" by `amount`, or "down", or it is read "from" lane `amount`.
    Where there is no such lane, the thread gets its own value.
    """

    kind: Literal["xor", "up", "down", "from"]
    value: Expression
    amount: int
    width: int

    @property
    def children(self) -> tuple[Expression, ...]:
        return (self.value,)


SomeExpression = TypeVar("SomeExpression", bound=Expression)


def constant(value: Any, dtype: DType) -> Constant:
    return Constant(dtype, np.asarray(value, dtype).tobytes())


def unspecified(dtype: DType) -> Unspecified:
    return Unspecified(dtype, bytes(dtype.itemsize))


def subscript_value(subscript: Index | Expression) -> Expression:
    return IndexValue(INT64, subscript) if isinstance(subscript, Index) else subscript


def apply(operation: str, *operands: Expression) -> Expression:
    """An operation whose result has the dtype of its first operand."""
    return Apply(operands[0].dtype, operation, operands)


def test(operation: str, *operands: Expression) -> Expression:
    """An operation whose result is a bool."""
    return Apply(BOOL, operation, operands)


def where(condition: Expression | Index, then: Expression, otherwise: Expression) -> Expression:
    if isinstance(condition, Index):
        if condition.is_constant:
            return then if condition.constant else otherwise
        condition = IndexValue(BOOL, condition)
    return then if then is otherwise else Apply(then.dtype, "where", (condition, then, otherwise))


class Choice(NamedTuple):
    condition: Index
    then: Expression
    otherwise: Expression


def choice_by_index(node: Expression) -> Choice | None:
    """A `where` on indices alone, or a guarded load."""
    match node:
        case Apply(_, "where", (IndexValue(_, condition), then, otherwise)):
            return Choice(condition, then, otherwise)
        case Element(dtype, array, subscripts, guard) if guard != TRUE:
            return Choice(guard, Element(dtype, array, subscripts), constant(0, dtype))
    return None


def conjuncts(condition: Expression) -> list[Expression]:
    """The parts that all have to hold."""
    found, stack = [], [condition]
    while stack:
        if isinstance(node := stack.pop(), Apply) and node.operation == "logical_and":
            stack += reversed(node.operands)
        else:
            found.append(node)
    return found


def factors_of(node: Expression) -> tuple[Expression, Expression] | None:
    """The two factors of a product or a square."""
    match node:
        case Apply(_, "multiply" | "scalar_multiply", (left, right)):
            return left, right
        case Apply(_, "square", (base,)):
            return base, base
        case Apply(_, "power", (base, Constant(value=exponent))) if exponent == 2:
            return base, base
    return None


def postorder(roots: Iterable[Expression], known: Callable[[Expression], bool] = lambda _: False) -> list[Expression]:
    """Each node under `roots` once, children first, leaving out those that are `known` and what only they reach."""
    order: list[Expression] = []
    seen: set[Expression] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen and not known(node):
            seen.add(node)
            stack.append((node, True))
            stack.extend((child, False) for child in reversed(node.children))
    return order


def loads_of(root: Expression) -> list[Element]:
    """The elements under `root`, each after those that its subscripts read."""
    return [node for node in postorder([root]) if isinstance(node, Element)]


def depending_on(part: Expression, root: Expression) -> set[Expression]:
    """`part`, and each node under `root` whose value depends on it."""
    found = {part}
    for node in postorder([root]):
        if not found.isdisjoint(node.children):
            found.add(node)
    return found


def rewrite(
    root: Expression,
    change: Callable[[Expression], Expression] = lambda node: node,
    change_index: Callable[[Index], Index] = lambda value: value,
) -> Expression:
    """Rebuild `root` from the leaves up: `change` sees each node after its children and indices have changed."""
    new: dict[Expression, Expression] = {}
    for node in postorder([root]):
        new[node] = change(node.rebuilt(new.__getitem__, change_index))
    return new[root]


def substitute(root: SomeExpression, values: Mapping[str, Index]) -> SomeExpression:
    """Replace variables in every index under `root`."""
    return cast(SomeExpression, rewrite(root, change_index=lambda value: value.substitute(values)))


def with_parts(
    root: Expression, parts: Mapping[Any, Expression], values: Mapping[str, Index] | None = None
) -> Expression:
    """`root` with each of `parts` replaced as a whole, even if it holds another, and `values` substituted elsewhere."""
    new: dict[Expression, Expression] = dict(parts)
    for node in postorder([root], new.__contains__):
        new[node] = node.rebuilt(new.__getitem__, lambda value: value.substitute(values or {}))
    return new[root]


def replacing(new: Mapping[Any, Expression]) -> Callable[[Expression], Expression]:
    """The `change` for `rewrite` that swaps the keys of `new` for their values."""
    return lambda node: new.get(node, node)


def variables_of(root: Expression) -> frozenset[str]:
    """The variables of every index under `root`."""
    found: set[str] = set()
    for node in postorder([root]):
        if isinstance(node, Element):
            found.update(node.guard.variables, *(s.variables for s in node.indices))
        elif isinstance(node, IndexValue):
            found |= node.value.variables
    return frozenset(found)


@dataclass(frozen=True)
class _NodeNumber:
    number: int


def _mapped(value: Any, child: Callable[[Any], Any], change: Callable[[Index], Index]) -> Any:
    if isinstance(value, tuple):
        return tuple([_mapped(item, child, change) for item in value])
    if isinstance(value, (Expression, _NodeNumber)):
        return child(value)
    return change(value) if isinstance(value, Index) else value


def _from_rows(rows: list[tuple[type[Expression], list[Any]]]) -> Expression:
    nodes: list[Expression] = []
    for kind, values in rows:
        nodes.append(
            kind(*(_mapped(value, lambda reference: nodes[reference.number], lambda i: i) for value in values))
        )
    return nodes[-1]
