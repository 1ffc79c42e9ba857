"""Which of Python's objects the traced code may change, and where.

The body of a traced loop or branch runs once, however often the program runs it. So a list, a dict, an iterator or an
instance may change only in the scope that owns it, which at first is the one that made it. The body of a loop may
borrow a container from around the loop, and the loop then carries what has changed in it: see `carried_trees`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from polysched.arguments.trees import entries, family, opened, refill
from polysched.frontend.tracing.facts import Facts, Scope
from polysched.model.signature import Container


@dataclass
class Loan:
    """By their `id`, the containers that the scope `inner` has `borrowed` from `outer`, with their entries then."""

    outer: Scope
    inner: Scope
    borrowed: dict[int, tuple[Any, dict[Any, Any]]] = field(default_factory=dict)


class Ownership:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._scopes: dict[int, tuple[object, Scope | None]] = {}
        self._loans: list[Loan] = []
        # A loop is traced several times. Each of these undoes a change to a container, or its sealing.
        self.history: list[Callable[[], object]] = []
        # What the function sees of a value that a container holds.
        self.unwrap: Callable[[Any], Any] = lambda value: value

    def own(self, value: Any) -> Any:
        self._scopes[id(value)] = value, self._facts.scope
        return value

    def seal(self, value: Any) -> Any:
        """It is the trace's own, but may not change anywhere."""
        if self.owns(value) and self.opened(value):  # An iterator that is used up stays so.
            self.history.append(partial(self._scopes.update, {id(value): self._scopes[id(value)]}))
        self._scopes[id(value)] = value, None
        return value

    def is_chosen(self, value: object) -> bool:
        """Whether it is a sealed container, which in Python may be one object with another."""
        return self.owns(value) and self.scope_of(value) is None and self.opened(value) is not None

    def is_borrowed(self, value: object) -> bool:
        return any(id(value) in loan.borrowed for loan in self._loans)

    def owns(self, value: object) -> bool:
        return id(value) in self._scopes

    def scope_of(self, value: object) -> Scope | None:
        return self._scopes.get(id(value), (None, None))[1]

    def opened(self, value: Any) -> tuple[Container, list[Any]] | None:
        """As in `trees`, but not for an object from outside, whose attributes would be read with no guard."""
        kind: Any = type(value)
        return opened(value) if family(kind) is not object or self.owns(value) else None

    def may_change(self, value: object) -> bool:
        """Whether it may change here. Ask just before each change."""
        if self.scope_of(value) is not self._facts.scope:
            return False
        if self.is_borrowed(value):
            self.remember(value)
        return True

    def borrow(self, container: object, scope: Scope | None = None) -> bool:
        """Let the present scope own it, if there are only loops that lend between this scope and the owner."""
        scope = scope or self._facts.scope
        if self.scope_of(container) is scope:
            return True
        loan = next((loan for loan in self._loans if loan.inner is scope), None)
        if loan is None or (found := entries(container)) is None or not self.borrow(container, loan.outer):
            return False
        loan.borrowed[id(container)] = container, found
        self._scopes[id(container)] = container, scope
        return True

    @contextmanager
    def lending(self, outer: Scope) -> Iterator[Loan]:
        """The present scope may borrow from `outer`, to which all goes back in the end."""
        self._loans.append(loan := Loan(outer, self._facts.scope))
        try:
            yield loan
        finally:
            self._loans.pop()
            for key, (container, _) in loan.borrowed.items():
                if self.scope_of(container) is loan.inner:
                    self._scopes[key] = container, outer

    def remember(self, container: object) -> None:
        self.history.append(partial(refill, container, entries(container) or {}))

    def roll_back(self, count: int) -> None:
        while len(self.history) > count:
            self.history.pop()()
