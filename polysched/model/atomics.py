"""The expressions that let threads share out writes through an index."""

from dataclasses import dataclass

from polysched.model.expressions import Apply, Expression


@dataclass(frozen=True, eq=False, repr=False)
class Elected(Apply):
    """`table[element] == number`, where no two instances that may write one element have the same number.

    So while the table stays as it is, this holds for at most one of them. Only the step `elect` makes these.
    """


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
