"""The expressions that let threads share out writes through an index."""

from dataclasses import dataclass

from polysched.model.dtypes import BOOL, INT64, UINT64
from polysched.model.expressions import Apply, Constant, Expression, IndexValue, apply, constant, subscript_value
from polysched.model.index import Index


@dataclass(frozen=True, eq=False, repr=False)
class Elected(Apply):
    """A comparison of `table[element]` that holds for at most one of the instances that may write the element.

    That is so while the table stays as it is. Only the steps `elect`, `fixed_point` and `locate` make these.
    """


@dataclass(frozen=True, eq=False, repr=False)
class Seldom(Apply):
    """A condition that is expected to fail, or a count to be 0, so that an estimate leaves out what waits for it."""


@dataclass(frozen=True, eq=False, repr=False)
class SeldomElected(Elected, Seldom):
    """Both at once."""


@dataclass(frozen=True, eq=False, repr=False)
class InPart(Apply):
    """Whether a subscript lies in a part of its axis, as `uint64(subscript - start) < length`.

    The parts cover an `extent`, so an estimate knows how often this holds. Only `sieve` makes these.
    """

    extent: Index

    @property
    def offset(self) -> Expression:
        """The subscript, counted from the start."""
        return self.operands[0].children[0]

    @property
    def length(self) -> int:
        bound = self.operands[1]
        assert isinstance(bound, Constant)
        return int(bound.value)

    def start_for(self, subscript: Index | Expression) -> Index | None:
        """Where the part starts, if this is a test of `subscript`."""
        match self.offset:
            case Apply(_, "subtract", (tested, IndexValue(_, start))) if tested is _as_int64(subscript):
                return start
        return None


def in_part(subscript: Index | Expression, start: Index, length: int, extent: Index) -> InPart:
    offset = apply("subtract", _as_int64(subscript), IndexValue(INT64, start))
    return InPart(BOOL, "less", (Apply(UINT64, "cast", (offset,)), constant(length, UINT64)), extent)


def _as_int64(subscript: Index | Expression) -> Expression:
    value = subscript_value(subscript)
    return value if value.dtype == INT64 else Apply(INT64, "cast", (value,))


@dataclass(frozen=True, eq=False, repr=False)
class AtomicUpdate(Expression):
    """The whole value of an assignment: where `condition` holds, fold `term` into the target in one indivisible access.

    The operator "store" replaces the target by a term on which all writers agree. "alone" is a plain store by the only
    writer, whose term may read the target. Only `lower` makes these.
    """

    operator: str
    condition: Expression
    term: Expression

    @property
    def children(self) -> tuple[Expression, ...]:
        return self.condition, self.term
