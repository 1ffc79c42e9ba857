"""Take the data sizes out of a statement, so that the model and isl never see one.

Its domain grows to the static bounds, and what they decided becomes a condition on data:

    for j in range(count):                      for j in range(N):
        s = s + x[start + j]          ->            s = where(j < count, s + x[min(start + j, N - 1)], s)

The instances that this adds must do no harm. They keep the target's value, report no fault, and touch no memory out of
bounds, whatever the data sizes hold: a subscript from data is clamped, and an affine one is guarded.
"""

from collections.abc import Callable, Sequence

from polysched.errors import Unsupported
from polysched.frontend.sharing import is_in_place
from polysched.frontend.tracing.builders import as_expression, both, cast, masked_check
from polysched.frontend.tracing.facts import ROOT, Scope, SourceLoop
from polysched.frontend.tracing.int_bounds import LONGEST
from polysched.frontend.tracing.recorder import Operation, Recorder, Shape, TensorStorage, by_axis
from polysched.model.affine import from_function, to_function
from polysched.model.dtypes import BOOL, INT64, UINT64, DType
from polysched.model.expressions import (
    Apply,
    Checked,
    Element,
    Expression,
    IndexValue,
    apply,
    constant,
    postorder,
    rewrite,
    substitute,
    test,
    unspecified,
    where,
)
from polysched.model.index import TRUE, ZERO, Call, Index, all_of, at_least, index, less
from polysched.model.statements import Assign


class StaticDomains:
    """Works on the statements of `operations`. `declare` gives the name of an array, and enters it in `storage`."""

    def __init__(
        self,
        recorder: Recorder,
        operations: Sequence[Operation],
        results: Sequence[str],
        declare: Callable[[TensorStorage], str],
    ) -> None:
        self.recorder, self.facts, self.data_sizes = recorder, recorder.facts, recorder.facts.data_sizes
        self.storage = {key: storage for key, storage in recorder.storage.items() if storage.is_argument}
        self._declare = declare
        self._capacities: dict[str, Shape] = {}
        # The storage that is read after a loop in which it is made.
        self._outliving = set(results)
        for operation in operations if self.data_sizes else ():
            for key in operation.reads:
                loops = recorder.storage[key].scope.loops
                if operation.scope.loops[: len(loops)] != loops:
                    self._outliving.add(key)

    def relaxed(self, conditions: Sequence[Index]) -> list[Index]:
        """The static conditions under which these may hold."""
        if not (names := self.data_sizes.among(*conditions)):
            return list(conditions)
        is_bounded = all(self.data_sizes[name].low and self.data_sizes[name].high for name in names)
        infinity = None if is_bounded else self.facts.unbounded()
        return [self.data_sizes.relaxed(condition, infinity) for condition in conditions]

    def capacity(self, storage: TensorStorage) -> Shape:
        """The most that each extent can be, for any data and in any iteration of the loops that it is made in."""
        if storage.is_argument:
            return storage.extents
        if storage.key not in self._capacities:
            self._capacities[storage.key] = tuple(self._largest(storage, extent) for extent in storage.extents)
        return self._capacities[storage.key]

    def _largest(self, storage: TensorStorage, extent: Index) -> Index:
        facts, scope = self.facts, storage.scope
        most = self.data_sizes.bound(extent, upper=True)
        if most is not None and facts.varies(most):
            domain = Scope(scope.loops, tuple(self.relaxed(scope.conditions))).domain
            values = to_function(most, None, scope.iterators).intersect_domain(domain).as_map().range()
            most = from_function(values.intersect_params(facts.sizes.context).dim_max(0))
        if most is None or (facts.sizes.unbounded & most.variables and facts.typical(most) > LONGEST):
            names = self.data_sizes.among(extent, *scope.conditions)
            source = next((self.data_sizes[name] for name in names if self.data_sizes[name].high is None), None)
            file, line = (source.file, source.line) if source else (None, None)
            hint = "Bound its length by a size, as in `min(n, len(x))`, or take a slice of a longer array."
            raise Unsupported("an array whose length comes from data and has no bound", file=file, line=line, hint=hint)
        with facts.inside(ROOT):
            return facts.greatest(most, ZERO)

    def touches_nothing(self, body: Assign) -> bool:
        """Whether a statement indexes an array with no elements, as it may on a branch that data never takes."""
        nodes = postorder([body.target, body.value])
        return any(isinstance(node, Element) and ZERO in self.storage[node.array].extents for node in nodes)

    def statement(
        self, operation: Operation, iterators: tuple[str, ...], conditions: Sequence[Index], body: Assign
    ) -> tuple[list[Index], Assign]:
        """The static conditions of a statement, and its body. `iterators` run over the axes of `operation`."""
        if operation.kind == "store":
            conditions, body = self._by_target(iterators, conditions, body)
        static, every = self.relaxed(conditions), operation.scope.iterators + iterators
        on_data = [part for condition in conditions for part in _conjuncts(condition) if self.data_sizes.among(part)]
        tests = {part: self._test(part, every) for part in on_data}
        active = both(*tests.values())

        def change(node: Expression) -> Expression:
            match node:
                case IndexValue() if self.data_sizes.among(node.value):
                    return self._expression(node.value, node.dtype)
                case Checked():
                    return masked_check(node, active)
                case Element():
                    return self._load(node, on_data)
            return node

        loops = tuple(SourceLoop(name, name, 1) for name in every)
        with self.facts.inside(Scope(loops, tuple(static))):
            # The value reads the target through the same subscripts, so that a fold stays one.
            target = self._element(body.target.rebuilt(lambda child: rewrite(child, change)), on_data)
            static += [target.guard] if target.guard.is_affine else []
        target = Element(target.dtype, target.array, target.subscripts)
        with self.facts.inside(Scope(loops, tuple(static))):
            value = rewrite(body.value, change)
        needed = self._needed(operation, iterators, on_data)
        if (condition := both(*(tests[part] for part in needed))) is None:
            return static, Assign(target, value)
        match value:
            case Apply(_, "where", (predicate, then, otherwise)) if otherwise is target:
                return static, Assign(target, where(test("logical_and", condition, predicate), then, target))
        if self._outlives(operation) or not self._is_unseen(operation, iterators, needed):
            return static, Assign(target, where(condition, value, target))
        # A loop that a data size ends must find it zero, and so it is stored.
        idle = constant(0, INT64) if self._is_data_size(target) else unspecified(value.dtype)
        # The loop that makes an array with no values yet ends at its length too.
        return static, Assign(target, where(condition, constant(0, value.dtype) if value is idle else value, idle))

    def _by_target(
        self, iterators: tuple[str, ...], conditions: Sequence[Index], body: Assign
    ) -> tuple[Sequence[Index], Assign]:
        """Let `x[start + i] = y[i]` run over the positions in `x`, which shows that no two instances meet."""
        shifts = {}
        for at in body.target.indices:
            moving = at.terms_in(iterators).atom
            if isinstance(moving, str) and self.data_sizes.among(at) and self.data_sizes.are_dense(at):
                shifts[moving] = index(moving) * 2 - at
        if not shifts:
            return conditions, body
        moved = Assign(substitute(body.target, shifts), substitute(body.value, shifts))
        return [condition.substitute(shifts) for condition in conditions], moved

    def _outlives(self, operation: Operation) -> bool:
        """Whether what an operation writes in a loop, to an array that is made there, is read after that."""
        storage = self.recorder.storage[operation.target.array]
        return bool(storage.scope.loops) and storage.key in self._outliving

    def _needed(self, operation: Operation, iterators: tuple[str, ...], on_data: list[Index]) -> list[Index]:
        """The conditions under which a statement acts. It may as well act where nothing sees that."""
        storage = self.recorder.storage[operation.target.array]
        is_made_here = operation.kind == "define" or (operation.kind == "update" and not is_in_place(operation))
        if not is_made_here or self._outlives(operation) or storage.key in self.data_sizes:
            return on_data
        # An array that one iteration makes and uses up may be made in an idle one too.
        own = [part for part in on_data if part not in _made_under(storage)]
        if operation.kind == "define":
            return own
        # Past its own length, a product or a scan may fill an array to its capacity, and so keeps its usual form.
        lengths = _own_lengths(operation, iterators, storage)
        return [part for part in own if part not in lengths or not self.data_sizes.are_dense(part)]

    def _is_unseen(self, operation: Operation, iterators: tuple[str, ...], conditions: list[Index]) -> bool:
        """Whether the element that an operation writes does not exist, where one of `conditions` fails."""
        storage = self.recorder.storage[operation.target.array]
        exists = _made_under(storage) | _own_lengths(operation, iterators, storage)
        is_plain = not operation.target.children and operation.target not in postorder([operation.value])
        return operation.kind == "define" or (is_plain and exists.issuperset(conditions))

    def _test(self, condition: Index, iterators: tuple[str, ...]) -> Expression:
        """A condition on data sizes. One that ends a loop is `iterator < count`, which lowering knows as an exit."""
        innermost = next((name for name in reversed(iterators) if name in condition.variables), None)
        match condition.atom:
            case Call("ge", (room,)) if innermost is not None and room.slope(innermost) == index(-1):
                count = self._expression(room + index(innermost) + 1)
                return test("less", IndexValue(INT64, index(innermost)), count)
        return self._expression(condition, BOOL)

    def _expression(self, value: Index, dtype: DType = INT64) -> Expression:
        names = self.data_sizes.among(value)
        loads = {name: Element(INT64, self._declare(self.recorder.storage[name]), ()) for name in names}
        return as_expression(value, loads, dtype)

    def _is_data_size(self, element: Element) -> bool:
        return self.storage[element.array].key in self.data_sizes

    def _load(self, load: Element, on_data: list[Index]) -> Expression:
        """What a guard on data kept from being touched is clamped instead. Nothing uses its value."""
        by_data = [part for part in _conjuncts(load.guard) if self.data_sizes.among(part)]
        static = all_of(*(part for part in _conjuncts(load.guard) if part not in by_data))
        return self._element(Element(load.dtype, load.array, load.subscripts, static), on_data + by_data)

    def _element(self, element: Element, on_data: list[Index]) -> Element:
        """`element`, kept in bounds at every point of the present scope."""
        facts, storage = self.facts, self.storage[element.array]
        subscripts: list[Index | Expression] = []
        limits = []
        for at, extent, room in zip(element.subscripts, storage.extents, self.capacity(storage), strict=True):
            if isinstance(at, Index) and not self.data_sizes.among(at) and (at.is_affine or not on_data):
                limits += [at_least(at, 0), less(at, room)] if at.is_affine else []
                subscripts.append(at)
                continue
            at = self._expression(at) if isinstance(at, Index) else at
            if not _is_checked_against(at, extent):
                # As an unsigned number, a negative subscript is too large.
                at = cast(apply("minimum", cast(at, UINT64), cast(IndexValue(INT64, room - 1), UINT64)), INT64)
            limits.append(at_least(room, 1))
            subscripts.append(at)
        with facts.inside(facts.scope.where(element.guard if element.guard.is_affine else TRUE)):
            unproved = [limit for limit in limits if not facts.proves(limit)]
        return Element(element.dtype, element.array, tuple(subscripts), all_of(element.guard, *unproved))


def _made_under(storage: TensorStorage) -> set[Index]:
    return {part for condition in storage.scope.conditions for part in _conjuncts(condition)}


def _own_lengths(operation: Operation, iterators: tuple[str, ...], storage: TensorStorage) -> set[Index]:
    """For each axis of the target, the condition that its subscript is below its length."""
    point = by_axis([index(name) for name in iterators])
    places = zip(operation.target.subscripts, storage.extents, strict=True)
    return {less(at.substitute(point), extent) for at, extent in places if isinstance(at, Index)}


def _conjuncts(condition: Index) -> list[Index]:
    match condition.atom:
        case Call("and", parts):
            return [conjunct for part in parts for conjunct in _conjuncts(part)]
    return [condition]


def _is_checked_against(subscript: Expression, extent: Index) -> bool:
    """Whether `subscript` is the check of an index against a static `extent`, which gives zero for a bad one."""
    if not isinstance(subscript, Checked):
        return False
    valid = subscript.valid
    while isinstance(valid, Apply) and valid.operation == "logical_or":  # The branches that mask it.
        valid = valid.operands[0]
    match valid:
        case Apply(_, "logical_and", (_, Apply(_, "less", (_, IndexValue(_, limit))))):
            return limit == extent
    return False
