"""The values that a pass over the columns keeps, as nodes of expressions."""

from dataclasses import dataclass

from polysched.analysis.folds import Operator
from polysched.model.expressions import Expression, postorder, with_parts


@dataclass(frozen=True, eq=False, repr=False)
class Total(Expression):
    """The fold of `term` over the columns so far. Equal folds are one node, so they are taken once.

    A term that holds other totals is *relative*: all of its columns count with the present values of those.
    """

    operation: str
    term: Expression

    @property
    def children(self) -> tuple[Expression, ...]:
        return (self.term,)

    @property
    def operator(self) -> Operator:
        return Operator(self.operation, self.dtype)

    @property
    def is_relative(self) -> bool:
        return bool(totals_in(self.term))


@dataclass(frozen=True, eq=False, repr=False)
class Earlier(Expression):
    """The value of a total after some of the columns: those before a tile, or those of one chunk."""

    total: Total

    @property
    def children(self) -> tuple[Expression, ...]:
        return (self.total,)


def totals_in(*roots: Expression) -> list[Total]:
    """Each after those that it is relative to."""
    return [node for node in postorder(roots) if isinstance(node, Total)]


def earlier(value: Expression) -> Expression:
    """What a function of totals was after those columns."""
    return with_parts(value, {total: Earlier(total.dtype, total) for total in totals_in(value)})
