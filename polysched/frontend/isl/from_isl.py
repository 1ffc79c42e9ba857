"""From isl's sets and maps, or their text, to statements and arrays under a tree."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import islpy as isl
import numpy as np

from polysched.analysis.accesses import touch
from polysched.analysis.dependences import edges, last_writers, occurs
from polysched.errors import ArgumentError, Instance
from polysched.frontend.constants import Choice
from polysched.frontend.isl.c_body import opaque
from polysched.frontend.isl.declarations import DeclaredStatement, declarations
from polysched.frontend.isl.in_bounds import scope_of
from polysched.frontend.isl.python_body import assignment
from polysched.frontend.parameters import Arguments, BoundArguments, bad_argument, size_names_in
from polysched.frontend.tracing.facts import Facts
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import size
from polysched.isl_tree.import_tree import import_order
from polysched.isl_tree.renaming import renamed_set
from polysched.model import tree
from polysched.model.expressions import Scalar
from polysched.model.index import index
from polysched.model.marks import Atomic, Bins, Pack, Pipeline, Reduce, Stage
from polysched.model.signature import (
    ArrayParameter,
    ConstantResult,
    Parameter,
    ScalarParameter,
    Signature,
    SizeParameter,
)
from polysched.model.state import State
from polysched.model.statements import Assign, Body, Statement
from polysched.polyhedra.context import budget, locked
from polysched.polyhedra.names import fresh
from polysched.polyhedra.sets import smallest_point, unite

Order = isl.Schedule | isl.ScheduleNode | isl.UnionMap | str
Specifications = Mapping[str, str]


@locked
def from_isl(
    statements: object,
    arrays: Specifications,
    order: Order | None = None,
    *,
    name: str = "program",
    scalars: Specifications | None = None,
    temporaries: Specifications | None = None,
) -> State:
    """The program that runs `statements` in `order`: by default one after another, each in lexicographic order.

    A statement is `(domain, body)`, or a dict of `domain` and `body`, or of `domain`, `code` in C, `reads` and
    `writes`. `statements` is a list of them, or a dict from names or domains to the rest. The call takes `arrays`,
    then `scalars`, then each size that is not the whole of an argument's extent, in order of first mention.
    """
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"a program's name is a string that is not empty, not {name!r}", argument="name")
    with budget("reading the program"), np.errstate(all="ignore"):
        declared = declarations(statements, order)
        program = _Program(_groups(arrays=arrays, scalars=scalars, temporaries=temporaries), declared)
        built = {each.name: program.statement(each) for each in declared}
        signature = Signature(name, program.parameters, ConstantResult(None))
        state = State(signature, program.facts.sizes, program.arrays, built, tree.NOTHING)
        if order is None:
            order = isl.Schedule.from_domain(unite(statement.domain for statement in built.values()))
        state = import_order(order, state)
        present = set(tree.statement_names(state.tree))
        state = _as_source(state.as_source(statements={key: built[key] for key in built if key in present}))
        _check_temporaries(state)
        return state


def _groups(**groups: Specifications | None) -> dict[str, dict[str, str]]:
    seen: set[str] = set()
    for group, given in groups.items():
        if given is not None and not isinstance(given, Mapping):
            raise ArgumentError(f"{group} must be a dict of specifications, not {type(given).__name__}", argument=group)
        for name, text in (given or {}).items():
            if not isinstance(name, str) or not name or name[0] in "%$@" or name in seen:
                raise ArgumentError(f"{name!r} in {group} is not a name, or is given twice", argument=group)
            if not isinstance(text, str):
                raise bad_argument(name, f"needs a specification like 'f32[M,N]' or 'f32', not {type(text).__name__}")
            seen.add(name)
    return {group: dict(given or {}) for group, given in groups.items()}


class _Program:
    """The arrays, scalars and sizes, and what the bodies have required of the sizes so far."""

    def __init__(self, groups: dict[str, dict[str, str]], declared: list[DeclaredStatement]) -> None:
        given = {name: text for group in groups.values() for name, text in group.items()}
        # Each symbol of a specification is first taken as an argument of its own, so that `f32[N+1]` is allowed.
        values = given | {f"${name}": name for name in size_names_in(given.values())}
        arguments = Arguments(
            BoundArguments(values, len(values), {}, frozenset()), frozenset(), True, frozenset(), Choice()
        )
        symbols = dict.fromkeys([*arguments.sizes.symbols, *(name for each in declared for name in each.sizes)])
        self.statement_names = {each.name for each in declared}
        self.facts = Facts(replace(arguments.sizes, symbols=tuple(symbols)), {})
        self.facts.iterators.update(name for each in declared for name in each.iterators)
        self.arrays = {
            name: replace(array, role="temporary") if name in groups["temporaries"] else array
            for name, array in arguments.arrays.items()
        }
        self.parameters = self._parameters(arguments.parameters[: len(given)], groups, given)
        self.scalars = {p.name: Scalar(p.dtype, p.name) for p in self.parameters if isinstance(p, ScalarParameter)}
        self.recorder = Recorder(self.facts)
        self.names: dict[str, Any] = dict(zip(given, arguments.values(self.recorder), strict=False))
        self.names |= {name: size(self.recorder, index(name)) for name in symbols}
        self.definitions = {operation.target.array: operation for operation in self.recorder.operations}

    def _parameters(
        self, parsed: tuple[Parameter, ...], groups: dict[str, dict[str, str]], given: dict[str, str]
    ) -> tuple[Parameter, ...]:
        kept: list[Parameter] = []
        wholes: set[object] = set()
        for parameter in parsed:
            name = parameter.name
            is_size = isinstance(parameter, SizeParameter) and parameter.value == index(name)
            if not is_size and not isinstance(parameter, ArrayParameter | ScalarParameter):
                raise ArgumentError(f"{name}={given[name]!r} is not like 'f32[M,N]', 'f32' or 'size'", argument=name)
            if not is_size and name in self.facts.sizes.symbols:
                raise bad_argument(name, "is the name of a size too")
            if name in groups["temporaries"]:
                if name not in self.arrays:
                    raise ArgumentError(
                        f"the temporary {name} must be an array; 'f32[]' has one element", argument=name
                    )
                continue
            kept.append(parameter)
            if is_size:
                wholes.add(name)
            elif name in self.arrays:
                wholes.update(extent.atom for extent in self.arrays[name].shape)
        return (*kept, *(SizeParameter(name, index(name)) for name in self.facts.sizes.symbols if name not in wholes))

    def _apart(self, declared: DeclaredStatement) -> DeclaredStatement:
        """The statement, where an iterator with the name of an array, a scalar or a size has another."""
        taken = {*self.names, *self.facts.sizes.names}
        if not (clashes := [name for name in declared.iterators if name in taken]):
            return declared
        if ambiguous := [name for name in clashes if name in re.findall(r"\w+", declared.text)]:
            raise ArgumentError(f"{ambiguous[0]} in {declared.name} is both an iterator and an array, scalar or size")
        taken |= {*declared.iterators, *re.findall(r"\w+", declared.text)}
        iterators = tuple(fresh(name, taken, "_") if name in clashes else name for name in declared.iterators)
        self.facts.iterators.update(iterators)
        return replace(declared, iterators=iterators, domain=renamed_set(declared.domain, declared.name, iterators))

    def statement(self, declared: DeclaredStatement) -> Statement:
        declared = self._apart(declared)
        if not declared.domain.intersect_params(self.facts.sizes.context).is_bounded():
            raise ArgumentError(f"the domain of {declared.name} is not bounded: {declared.domain}")
        domain = declared.domain
        if not domain.is_bounded():
            domain = domain.intersect_params(self.facts.sizes.context)
        self.facts.place = declared.name
        self.recorder.operations.clear()
        with self.facts.inside(scope_of(declared)):
            if declared.opaque:
                body: Body = opaque(declared, self.facts, self.arrays, self.scalars, self.statement_names)
            else:
                body = assignment(declared, self.recorder, self.names, self.arrays, self.definitions)
        return Statement(declared.name, declared.iterators, domain, body)


def _as_source(state: State) -> State:
    """The order defines the program, so a set node whose children depend on each other runs them as they are listed."""
    for node in tree.walk(state.tree):
        mapped = isinstance(node, tree.Loop) and (node.binding or node.vector)
        label = node.label if isinstance(node, tree.Mark) else None
        if mapped or isinstance(label, Stage | Reduce | Pack | Pipeline | Atomic | Bins):
            raise ArgumentError(
                "`order` binds, vectorises, stages or reduces, which has to be checked against a program: "
                "give the plain order here, and this tree to program.schedule(tree)",
                argument="order",
            )

    def is_free(node: tree.Sequence) -> bool:
        return not any(
            occurs(state, edge.within(edge.source.loops_above(node)))
            for edge in edges(state, state.places_under(node))
            if any(at is node and first != second for at, first, second in edge.common_path())
        )

    def rebuilt(node: tree.Node) -> tree.Node:
        inside = [rebuilt(child) for child in tree.children(node)]
        if isinstance(node, tree.Sequence) and not node.ordered and not is_free(node):
            return tree.sequence(inside)
        return tree.with_children(node, inside)

    return state.as_source(tree=rebuilt(state.tree))


def _check_temporaries(state: State) -> None:
    """Refuse a read that certainly comes before any write. C may only write what it declares, so it is not judged."""
    for statement in state.statements.values():
        for access in statement.accesses if isinstance(statement.body, Assign) else ():
            array = state.arrays[access.array]
            if access.writes or array.role != "temporary" or not (found := touch(statement, access, array)).exact:
                continue
            unset = found.relation.domain().intersect_params(state.sizes.context)
            if array.storage in state.writes:
                has_writer = last_writers(state, statement, access)[0].domain()
                unset = unset.subtract(has_writer.extract_set(unset.get_space()))
            if not unset.is_empty():
                point = dict(zip(statement.iterators, smallest_point(unset)[1], strict=True))
                problem = f"reads the temporary {array.name} before it is written"
                raise ArgumentError(f"{Instance(statement.name, point)} {problem}", argument=array.name)
