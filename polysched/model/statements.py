"""Statements: a set of instances, and what each one does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import cast

import islpy as isl

from polysched.model.affine import to_function
from polysched.model.dtypes import BOOL
from polysched.model.expressions import Element, Expression, IndexValue, postorder, rewrite
from polysched.model.index import FALSE, TRUE, Index


@dataclass(frozen=True)
class Assign:
    """`target = value`, with equal dtypes. It always writes, if the target's guard holds.

    A write under a condition on data is `target = where(condition, value, target)`.
    """

    target: Element
    value: Expression

    def with_reads(self, array: str, change: Callable[[Element], Expression]) -> Assign:
        """With `change` applied to each element of `array` that is read, also in the target's subscripts."""

        def changed(root: Expression) -> Expression:
            return rewrite(root, lambda x: change(x) if isinstance(x, Element) and x.array == array else x)

        return Assign(self.target.rebuilt(changed), changed(self.value))


@dataclass(frozen=True)
class Reference:
    """A name that opaque C may use: a number, a reference to an `Element`, or a pointer to a whole array (its name).

    What is `written` may also keep its old value, so it counts as read too. Through a pointer, the code touches only
    the elements that meet `region`, an affine condition on the iterators, the sizes and `element_coordinates`.
    """

    name: str
    value: Expression | str
    written: bool = False
    region: Index = TRUE


def element_coordinates(rank: int) -> list[str]:
    """The variables that stand for an element's subscripts in a region."""
    return [f"@{axis}" for axis in range(rank)]


@dataclass(frozen=True)
class Opaque:
    """C statements, which touch memory only through `references`."""

    code: str
    references: tuple[Reference, ...]


@dataclass(frozen=True)
class Barrier:
    """Every thread of a block waits for the others. Only `lower` makes these."""

    reason: str


@dataclass(frozen=True)
class TensorMap:
    """For a tensor copy of `array`: its `axes` from the contiguous one on, and the extents of a `box` along them."""

    array: str
    axes: tuple[int, ...]
    box: tuple[int, ...]


@dataclass(frozen=True)
class Instruction:
    """A call of a device helper, with the addresses of `results`, `sources` and any `tensor_map`, and then `values`.

    Each element is the first of a run that the helper knows. A whole block comes to a `collective` one together.
    Only `lower` makes these, and it puts their accesses in order itself. Elements in shared memory lie further along
    their first axis by any `stage`, which a thread counts as it goes round a ring, unless that axis has one.
    """

    helper: str
    results: tuple[Element, ...] = ()
    sources: tuple[Element, ...] = ()
    values: tuple[Expression, ...] = ()
    collective: bool = True
    tensor_map: TensorMap | None = None
    stage: Expression | None = None


@dataclass(frozen=True)
class Leave:
    """The innermost loop around ends unless `test` holds. Only `lower` makes these, at the start of a loop's body.

    A test that is `exact` is the one that the statements make. If `polled` holds, a fault that has been reported ends
    the loop too. A whole block comes to a `collective` one together. The host may skip one that is `optional`.
    """

    test: Expression
    exact: bool = False
    polled: Index = FALSE
    collective: bool = False
    optional: bool = False


Body = Assign | Opaque | Barrier | Instruction | Leave


@dataclass(frozen=True)
class Access:
    """A read or a write of one `element`, or where that is None, of any part of `array` within `region`."""

    array: str
    element: Element | None
    writes: bool
    region: Index = TRUE


def read_of(element: Element) -> Access:
    return Access(element.array, element, False)


@dataclass(frozen=True, eq=False)
class Statement:
    """`domain` is `[sizes] -> { name[iterators] }`, bounded for any sizes. No iterator has the name of a size.

    A sum that NumPy takes in pairs or in blocks has a `run`: the most terms that NumPy adds one after another.
    """

    name: str
    iterators: tuple[str, ...]
    domain: isl.Set
    body: Body
    run: int | None = None

    @cached_property
    def accesses(self) -> tuple[Access, ...]:
        return accesses_of(self.body)

    def function(self, value: Index) -> isl.PwAff:
        """`{ name[iterators] -> [value] }`"""
        return to_function(value, self.name, self.iterators)

    def mapped(self, change: Callable[[Expression], Expression]) -> Statement:
        """This statement with `change` applied to the root of each of its expressions, its target among them.

        `change` may give the iterators another meaning, so a pointer's region widens to its whole array.
        """
        return replace(self, body=mapped(self.body, change))

    def with_elements(self, change: Callable[[Element], Expression]) -> Statement:
        """This statement with `change` applied to every element that it reads or writes."""
        return replace(self, body=with_elements(self.body, change))

    def substituted(self, values: Mapping[str, Index]) -> Statement:
        """This statement with variables replaced in its body."""
        return replace(self, body=substituted(self.body, values))


@lru_cache(maxsize=1024)
def accesses_of(body: Body) -> tuple[Access, ...]:
    """The reads, each once, and then the writes."""
    whole: list[Access] = []
    match body:
        case Assign(target, value):
            roots, written = [*target.children, value], [target]
        case Opaque(_, references):
            roots = [r.value for r in references if isinstance(r.value, Expression)]
            written = [r.value for r in references if r.written and isinstance(r.value, Element)]
            pointers = [(r.value, r) for r in references if isinstance(r.value, str)]
            whole = [Access(array, None, False, r.region) for array, r in pointers]
            whole += [Access(array, None, True, r.region) for array, r in pointers if r.written]
        case Instruction(_, results, sources, values):
            roots, written = [*sources, *values, *filter(None, [body.stage])], list(results)
            whole = [Access(body.tensor_map.array, None, False)] if body.tensor_map else []
        case Leave(test):
            roots, written = [test], []
        case Barrier():
            return ()
    reads = [Access(node.array, node, False) for node in postorder(roots) if isinstance(node, Element)]
    return (*reads, *whole, *(Access(element.array, element, True) for element in written))


def mapped(
    body: Body, change: Callable[[Expression], Expression], region: Callable[[Index], Index] = lambda _: TRUE
) -> Body:
    """`body` with `change` applied to the root of each expression. By default each pointer loses its `region`."""
    match body:
        case Assign(target, value):
            new_target = change(target)
            assert isinstance(new_target, Element)
            return Assign(new_target, change(value))
        case Opaque(code, references):
            changed = (
                replace(r, region=region(r.region)) if isinstance(r.value, str) else replace(r, value=change(r.value))
                for r in references
            )
            return Opaque(code, tuple(changed))
        case Instruction(_, results, sources, values):
            written, read = (tuple(cast(Element, change(one)) for one in some) for some in (results, sources))
            return replace(
                body,
                results=written,
                sources=read,
                values=tuple(map(change, values)),
                stage=body.stage and change(body.stage),
            )
        case Leave(test):
            polled = change(IndexValue(BOOL, body.polled))
            assert isinstance(polled, IndexValue)
            return replace(body, test=change(test), polled=polled.value)
    return body


def rewritten(
    body: Body,
    change: Callable[[Expression], Expression] = lambda node: node,
    change_index: Callable[[Index], Index] = lambda value: value,
) -> Body:
    """`body` with `rewrite` applied to each of its expressions, and `change_index` to each region too."""
    return mapped(body, lambda root: rewrite(root, change, change_index), change_index)


def with_elements(body: Body, change: Callable[[Element], Expression]) -> Body:
    return rewritten(body, lambda node: change(node) if isinstance(node, Element) else node)


def substituted(body: Body, values: Mapping[str, Index]) -> Body:
    return rewritten(body, change_index=lambda value: value.substitute(values))


def elements(bodies: Iterable[Body]) -> list[Element]:
    """The elements that `bodies` touch, in the order in which they first do."""
    return list(dict.fromkeys(access.element for body in bodies for access in accesses_of(body) if access.element))
