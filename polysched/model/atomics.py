"""The expressions that let threads share out writes through an index."""

from dataclasses import dataclass

from polysched.model.expressions import Apply, Expression


@dataclass(frozen=True, eq=False, repr=False)
class Elected(Apply):
    """A comparison of `table[element]` that holds for at most one of the instances that may write the element.

    That is so while the table stays as it is. Only the steps `elect` and `fixed_point` make these.
    """


@dataclass(frozen=True, eq=False, repr=False)
class Seldom(Apply):
    """A condition that is expected to fail, so that an estimate leaves out what waits for it."""


@dataclass(frozen=True, eq=False, repr=False)
class SeldomElected(Elected, Seldom):
    """Both at once."""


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
