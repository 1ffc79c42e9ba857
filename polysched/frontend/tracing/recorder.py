"""The record of a trace: one operation on whole arrays after another, each with storage of its own.

Nothing is decided here. Once the function has run, `inlining` joins the operations of a line into one statement.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

from polysched.errors import Unsupported
from polysched.frontend.limits import OverLimit, check_limit
from polysched.frontend.tracing import lenses
from polysched.frontend.tracing.builders import both, masked_check
from polysched.frontend.tracing.closed_forms import ClosedForm, closed_form
from polysched.frontend.tracing.facts import Facts, Scope
from polysched.frontend.tracing.ownership import Ownership
from polysched.frontend.worklist import reachable
from polysched.model.affine import from_set
from polysched.model.dtypes import BOOL, DType
from polysched.model.expressions import (
    Checked,
    Element,
    Expression,
    IndexValue,
    Reported,
    constant,
    postorder,
    substitute,
    variables_of,
    where,
)
from polysched.model.index import TRUE, Index, index
from polysched.model.sizes import Sizes

MAX_OPERATIONS = 50_000
# Work is counted in evaluations of an expression, and what is rolled back stays counted.
_OPERATION_WORK, _RETRY_WORK = 20, 100
# So many levels of an expression are looked into, to prove something of it.
_DEEPEST = 48
# The key of a new array starts with this, which no name of the user's does.
_KEY = "%"

Shape = tuple[Index, ...]
WriteKind = Literal["store", "rebind", "update"]


@cache
def axis_names(rank: int) -> tuple[str, ...]:
    """The variables that stand for a point of an array. No user's name looks like them."""
    return tuple(f"${axis}" for axis in range(rank))


@cache
def axes(rank: int) -> Shape:
    return tuple(map(index, axis_names(rank)))


def by_axis(point: Sequence[Index]) -> dict[str, Index]:
    """The value of each axis's variable at `point`."""
    return dict(zip(axis_names(len(point)), point, strict=True))


@dataclass(eq=False)
class TensorStorage:
    """The memory of an argument, which has `strides`, or of a new array, whose axes lie in `order`, slowest first.

    A new array with a `name` keeps its own statement, unless the next value of that name has `superseded` it. One that
    is `pinned` always does, and so does one that is `reused` by a contraction, if it takes any arithmetic.
    """

    key: str
    dtype: DType
    extents: Shape
    scope: Scope
    order: tuple[int, ...] = ()
    strides: Shape | None = None
    name: str | None = None
    superseded: bool = False
    pinned: bool = False
    reused: bool = False
    value: Expression | None = None  # Its elements, until something writes to them.
    closed_form: ClosedForm | None = None  # The same, if they follow from sizes and positions.
    immutable: bool = False  # Whether no write is expected: it is a scalar, or what a loop runs over.
    closed_form_used: bool = False  # Whether a loop that it was not made in has used that closed form.
    has_incidental_order: bool = False  # Whether `order` is kept only if the array is returned.
    is_kept: bool = False  # Whether it is an argument that the program itself holds, and no caller may get a view of.
    has_effect: bool = False  # Whether it is computed for its fault, even if nothing reads it.
    needs_no_check: bool = False  # Whether it is the subscript that a mask stands for, and so is in bounds.
    upper_bound: Index | None = None  # Of a scalar that counts something, or is a position.

    @property
    def is_argument(self) -> bool:
        return self.strides is not None

    @property
    def whole(self) -> Element:
        return Element(self.dtype, self.key, axes(len(self.extents)))


@dataclass(frozen=True, eq=False)
class Operation:
    """`target = value` at each point of `extents` where `predicate` holds. The kinds are:

    - "define": the first value of a new array;
    - "store": a write in place, which reads all that it needs first;
    - "rebind": the same, to storage that stands for a variable;
    - "update": a write whose points run in order. Its first `shared` loops are those of the operation before.
      Its statement gets its `run`.
    """

    kind: Literal["define", "store", "rebind", "update"]
    scope: Scope
    extents: Shape
    target: Element
    value: Expression
    predicate: Expression | None = None
    shared: int | None = None
    run: int | None = None

    @cached_property
    def nodes(self) -> list[Expression]:
        return postorder([*self.target.children, self.value, *([] if self.predicate is None else [self.predicate])])

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """The storage that it loads, and that of the data sizes which it mentions."""
        indices = [*self.scope.conditions, *self.extents, *self.target.indices]
        for node in self.nodes:
            indices += [node.guard, *node.indices] if isinstance(node, Element) else []
            indices += [node.value] if isinstance(node, IndexValue) else []
        sizes = sorted({name for value in indices for name in value.variables if name.startswith(_KEY)})
        return tuple(dict.fromkeys([*self.loads, *sizes]))

    @cached_property
    def loads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.array for node in self.nodes if isinstance(node, Element)))


@dataclass(frozen=True, eq=False)
class Alias:
    """`copy` stands for an array that in Python may be `source` itself. The operations from `position` on see both.

    If it `is_whole`, it is all of `source`, element for element, exactly `when` that holds, or with None always.
    Unless it `replaces` what `copy` stood for, as an item of a list does not, it lasts to the end of the function.
    """

    source: TensorStorage
    copy: TensorStorage
    position: int
    scope: Scope
    refusal: Unsupported
    is_whole: bool = False
    when: Expression | None = None
    replaces: bool = True


Checkpoint = tuple[int, int, int, Sizes, int]


class Overflow(NamedTuple):
    """The check with the message `fault` fails in the loop at `place`, where `symbols` have their example values."""

    fault: str
    place: str
    symbols: frozenset[str]


class NotConstant(Exception):
    """Constant evaluation of a loop gives up: the loop records an operation, or takes too long."""


class Recorder:
    run: Callable[..., Any]  # Traces a call of a function in `frontend.library`. The interpreter provides it.

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.storage: dict[str, TensorStorage] = {}
        self.operations: list[Operation] = []
        self.aliases: list[Alias] = []
        self.notes: list[str] = []
        self.file: str | None = None
        self.line: int | None = None
        self.work = 0
        self.count_with: Callable[[set[str]], None] | None = None  # Is told of the float arguments that give a count.
        self.ownership = Ownership(facts)
        # Makes a constant array an argument that the program holds, and gives its `Tensor`.
        self.keep: Callable[[Any], Any] | None = None
        # Starts the trace again if this constant is an array from outside, which can be an argument instead.
        self.ask_to_write: Callable[[Any], None] = lambda _: None
        self.has_union_arrays = False  # Until there is one, no call looks for them.
        self.assumed_types: list[object] = []  # See `tracers.assume_type`.
        # During constant evaluation of a loop: the work at which that is given up.
        self.constant_work_limit: int | None = None
        # See `overflows`: the places of the loops that are to be unrolled, and what is predicted of the others.
        self.unrolled_loops: frozenset[str] = frozenset()
        self.overflows: set[Overflow] = set()
        self.hoistable_runs: list[frozenset[Operation]] = []  # See `hoisting`.
        # Whether someone handles `NeedsSizes` and `NeedsCompaction`. If so, what the lines `compacted` read through a
        # mask is an array, and what the lines `left_masked` have read is `Masked`.
        self.can_start_again = False
        self.compacted: frozenset[str] = frozenset()
        self.left_masked: set[str] = set()
        self.value_numbers: dict[object, str] = {}  # See `value_numbers`.
        self._remembered: dict[object, tuple[int, Operation, object]] = {}
        facts.check = lambda condition, fault: self.assertion(IndexValue(BOOL, condition), fault)

    def remember(self, key: object, value: object) -> None:
        """Keep `value`, which the last operation has finished, for as long as that is not rolled back."""
        self._remembered[key] = len(self.operations) - 1, self.operations[-1], value

    def recall(self, key: object) -> object:
        if key not in self._remembered:
            return None
        position, operation, value = self._remembered[key]
        return value if self.operations[position : position + 1] == [operation] else None

    def allocate(self, dtype: DType, extents: Shape, order: tuple[int, ...] | None = None) -> TensorStorage:
        check_limit("axes in an array", len(extents), self.file, self.line)
        key = f"{_KEY}{len(self.storage)}"
        order = tuple(range(len(extents))) if order is None else order
        self.storage[key] = TensorStorage(key, dtype, extents, self.facts.scope, order)
        return self.storage[key]

    def spend(self, work: int = 1) -> None:
        self.work += work
        if self.work > MAX_OPERATIONS * _OPERATION_WORK:
            construct = f"a function that takes more than {MAX_OPERATIONS} operations to trace"
            raise OverLimit(construct, file=self.file, line=self.line, hint="Use loops over ranges.")
        if self.constant_work_limit is not None and self.work > self.constant_work_limit:
            raise NotConstant

    def emit(self, operation: Operation) -> None:
        if self.constant_work_limit is not None:
            raise NotConstant
        self.spend(_OPERATION_WORK)
        self.operations.append(operation)
        self.storage[operation.target.array].value = None

    def define(self, value: Expression, extents: Shape = (), order: tuple[int, ...] | None = None) -> TensorStorage:
        """A new array. It is computed whether or not the predicate holds: no one can see it otherwise."""
        storage = self.allocate(value.dtype, extents, order)
        self.emit(Operation("define", self.facts.scope, extents, storage.whole, value))
        storage.value, storage.closed_form = value, closed_form(value, self.closed_form_at)
        return storage

    def closed_form_at(self, load: Element) -> ClosedForm | None:
        storage = self.storage[load.array]
        point = [subscript for subscript in load.subscripts if isinstance(subscript, Index)]
        if storage.closed_form is None or len(point) < len(load.subscripts) or load.guard != TRUE:
            return None
        if storage.scope.loops != self.facts.scope.loops:
            # A write further down this loop's body would come before this read, in the next iteration.
            if not storage.immutable or storage.scope.loops != self.facts.scope.loops[: len(storage.scope.loops)]:
                return None
            storage.closed_form_used = True
        return ClosedForm(storage.closed_form.numerator.substitute(by_axis(point)), storage.closed_form.denominator)

    def write(
        self,
        kind: WriteKind,
        extents: Shape,
        target: Expression,
        value: Expression,
        mask: Expression | None = None,
    ) -> None:
        """Write where `mask` holds, the branch is taken and the target's subscripts are in bounds."""
        if not isinstance(target, Element):
            self._write_through_lens(kind, extents, target, value, mask)
            return
        scope, storage = self.facts.scope, self.storage[target.array]
        if storage.closed_form_used:
            raise Unsupported(
                "writing to an array of positions that a loop has read", hint="Assign it to a name first."
            )
        storage.closed_form = None
        if kind != "rebind" and any(storage in (alias.source, alias.copy) for alias in self.aliases):
            for alias in self.aliases:  # The write may be repeated in any of them.
                alias.source.closed_form = alias.copy.closed_form = None
        taken = None if storage.scope.predicate is scope.predicate else scope.predicate
        valid = [node.valid for node in postorder(target.children) if isinstance(node, Checked)]
        self.emit(Operation(kind, scope, extents, target, value, both(taken, mask, *valid)))

    def _write_through_lens(
        self, kind: WriteKind, extents: Shape, target: Expression, value: Expression, mask: Expression | None
    ) -> None:
        if len(list(lenses.stores(target, value))) > 1:
            if kind == "update":
                raise Unsupported("this update of a view whose elements have another size than its array's")
            # The first store may change what these read.
            value, mask = self.define(value, extents).whole, mask and self.define(mask, extents).whole
        for own, values in lenses.by_position(target, dict(zip(axis_names(len(extents)), extents, strict=True))):
            placed = (lenses.moved(target, values), substitute(value, values), mask and substitute(mask, values))
            for store in lenses.stores(*placed):
                self.write(kind, own, *store)

    def alias(self, source: TensorStorage, copy: TensorStorage, construct: str, hint: str, **how: Any) -> None:
        refusal = Unsupported(construct, file=self.file, line=self.line, hint=hint)
        self.aliases.append(Alias(source, copy, len(self.operations), self.facts.scope, refusal, **how))

    def checked(self, value: Expression, valid: Expression, fault: str, mask: Expression | None = None) -> Expression:
        """`value` where it is `valid`, else zero, and a fault unless the branch is not taken or `mask` is false."""
        return masked_check(Checked(value.dtype, value, valid, f"{fault} at {self.facts.place}"), self.taken(mask))

    def reported(self, value: Expression, valid: Expression, fault: str) -> Expression:
        """Like `checked`, for a value that can do no harm where it is not valid, and so is kept there."""
        return masked_check(Reported(value.dtype, value, valid, f"{fault} at {self.facts.place}"), self.taken())

    def raising(self, value: Expression, valid: Expression, fault: str) -> Expression:
        """`value`, for which Python raises an exception unless it is `valid`.

        If sizes and scalar arguments decide that, the host checks it at the call, and no kernel pays for it.
        """
        message, scope = f"{fault} at {self.facts.place}", self.facts.scope
        check = self.as_host_check(masked_check(Checked(BOOL, valid, valid, message), scope.predicate).valid)
        if check is None or self.facts.data_sizes.among(*scope.conditions):
            return self.reported(value, valid, fault)
        reached = TRUE if not scope.conditions else from_set(scope.domain.params(), known=self.facts.sizes.context)
        made = Checked(BOOL, check, where(reached, check, constant(True, BOOL)), message)
        if made not in self.facts.sizes.checks:
            self.facts.sizes = replace(self.facts.sizes, checks=(*self.facts.sizes.checks, made))
        return value

    def assertion(self, valid: Expression, fault: str) -> TensorStorage:
        """Report a fault unless `valid` holds, whatever is read later."""
        storage = self.define(self.raising(valid, valid, fault))
        storage.has_effect = True
        return storage

    def inlined(self, value: Expression, levels: int = _DEEPEST) -> Expression:
        """`value` with the scalars that it loads written out, as far as they keep their first values."""
        done: dict[Expression, Expression] = {}

        def written_out(node: Expression, depth: int) -> Expression:
            if node not in done:
                storage = self.storage[node.array] if isinstance(node, Element) and node.guard == TRUE else None
                if depth > levels:
                    return node
                if storage is not None and storage.immutable and not storage.extents and storage.value is not None:
                    done[node] = written_out(storage.value, depth + 1)
                else:
                    done[node] = node.rebuilt(lambda child: written_out(child, depth + 1), lambda same: same)
            return done[node]

        return written_out(value, 0)

    def as_host_check(self, value: Expression) -> Expression | None:
        """`value` in terms of sizes and scalar arguments, if nothing else goes into it."""
        value = self.inlined(value)
        if any(isinstance(node, Element | Checked) for node in postorder([value])):
            return None
        return value if variables_of(value).issubset(self.facts.sizes.names) else None

    def predicated(self, condition: Expression | None) -> AbstractContextManager[None]:
        """What is traced inside reports a fault only where `condition` holds, and only if its result is read."""
        scope = self.facts.scope
        return self.facts.inside(scope if condition is None else replace(scope, predicate=self.taken(condition)))

    @contextmanager
    def hoistable(self) -> Iterator[None]:
        """What is traced inside only makes new arrays, and is computed once for a loop that does not change it."""
        start = len(self.operations)
        yield
        if self.facts.scope.loops:
            self.hoistable_runs.append(frozenset(self.operations[start:]))

    def taken(self, mask: Expression | None = None) -> Expression | None:
        """The condition on data under which the present code runs, and `mask` holds. None if there is none."""
        return both(self.facts.scope.predicate, mask)

    def written_since(self, position: int) -> set[str]:
        """The storage that the operations from `position` on write to."""
        return {operation.target.array for operation in self.operations[position:]}

    def writes_to(self, element: Expression, since: int) -> list[Operation]:
        return [operation for operation in self.operations[since:] if operation.target is element]

    def checkpoint(self) -> Checkpoint:
        return len(self.operations), len(self.aliases), len(self.notes), self.facts.sizes, len(self.ownership.history)

    def roll_back(self, checkpoint: Checkpoint) -> None:
        operations, aliases, notes, sizes, changes = checkpoint
        del self.operations[operations:], self.aliases[aliases:], self.notes[notes:]
        self.facts.restore(sizes)
        self.ownership.roll_back(changes)

    def retry(self, checkpoint: Checkpoint) -> None:
        """Roll back, to trace the same code another way. In a nest, the ways multiply."""
        self.roll_back(checkpoint)
        self.spend(_RETRY_WORK * (1 + len(self.facts.scope.loops)))


def backward_slice(keys: Iterable[str], operations: Iterable[Operation]) -> set[str]:
    """`keys`, and all the storage that `operations` compute them from, directly or not."""
    reads: dict[str, set[str]] = {}
    for operation in operations:
        reads.setdefault(operation.target.array, set()).update(operation.reads)
    return set(reachable(keys, lambda key: reads.get(key, ()), key=str))
