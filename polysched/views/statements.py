"""A program's statements, with their domains and accesses."""

from __future__ import annotations

import re
from dataclasses import dataclass

import islpy as isl

from polysched.isl_tree.renaming import named_set
from polysched.model.state import State
from polysched.model.statements import Statement
from polysched.model.tree import statement_names
from polysched.polyhedra.canonical_text import set_text
from polysched.polyhedra.context import locked
from polysched.polyhedra.names import unescape
from polysched.views.code import LOOPS, highlighted
from polysched.views.expressions import expression_text, statement_text
from polysched.views.html import Html, View, table, tag


@dataclass(frozen=True, eq=False)
class StatementInfo:
    """`body`, `reads` and `writes` are text. An access through a pointer is `A[...]`."""

    name: str
    iterators: tuple[str, ...]
    domain: isl.Set
    body: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]

    def __repr__(self) -> str:
        facts = {"domain": _constraints(self.domain), "reads": ", ".join(self.reads), "writes": ", ".join(self.writes)}
        return "\n".join([f"{_instance(self)}: {self.body}", *(f"  {k:6}  {v}" for k, v in facts.items() if v)])


class Statements(tuple[StatementInfo, ...], View):
    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "no statements"

    def _html(self, room: int) -> Html:
        rows = (
            (
                tag("em", _instance(row)),
                highlighted(row.body, LOOPS),
                _constraints(row.domain),
                ", ".join(row.reads),
                ", ".join(row.writes),
            )
            for row in self
        )
        return table(["statement", "does", "domain", "reads", "writes"], rows, len(self), "statement", room)


@locked
def statement_table(state: State) -> Statements:
    return Statements(_info(state.statements[name]) for name in statement_names(state.tree))


def _info(statement: Statement) -> StatementInfo:
    reads, writes = (
        dict.fromkeys(
            expression_text(access.element) if access.element else f"{access.array}[...]"
            for access in statement.accesses
            if access.writes == wanted
        )
        for wanted in (False, True)
    )
    domain = named_set(statement.domain, statement)
    return StatementInfo(statement.name, statement.iterators, domain, statement_text(statement), (*reads,), (*writes,))


def _instance(row: StatementInfo) -> str:
    return f"{row.name}({', '.join(row.iterators)})"


@locked
def _constraints(domain: isl.Set) -> str:
    """isl's text, less the tuple where that only lists the iterators."""
    text = set_text(domain).body
    head, _, constraints = text.partition(" : ")
    if "=" in head or ";" in text:
        return re.sub(r"x__\w+", lambda name: unescape(name[0]), text)
    return re.sub(r"x__\w+", lambda name: unescape(name[0]), constraints) or "once"
