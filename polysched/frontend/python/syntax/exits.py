"""Loops that stop early, rewritten so that each iteration runs to its end, where a test says whether another follows.

    for i in range(n):                 for i in range(n):      # Goes on if `not stopped`.
        if x[i] < 0:                       stopped = False
            break              ->          if x[i] < 0:
        y[i] = x[i]                            stopped = True
                                               continue
                                           y[i] = x[i]

A `return` first becomes a `break`. Nothing runs after it, so its value is the same behind the loop.
"""

import ast
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from polysched.frontend.python.syntax.ast_helpers import Block, assigned, contains, increment, mentions, spliced
from polysched.polyhedra.names import fresh

Loop = ast.For | ast.While
_Statement = TypeVar("_Statement", bound=ast.stmt)

# For `counter < bound` and the like: which way the counter must go, and what makes the bound a range's stop.
_SIDES = {ast.Lt: (1, 0), ast.LtE: (1, 1), ast.Gt: (-1, 0), ast.GtE: (-1, -1)}


class Induction(NamedTuple):
    """`while name < bound`, where each iteration adds `step` to `name` once, and changes neither `step` nor `bound`."""

    name: str
    bound: ast.expr
    step: ast.expr
    direction: int
    past: int


class Exits:
    """`body` has no `break`, no `return` in a loop and no `else` on one. `flags` has each loop's `stopped`, if any."""

    def __init__(self, body: Block) -> None:
        self.flags: dict[ast.stmt, str] = {}
        # For a loop that may stop: a variable for its item, and an iteration that does nothing once it has stopped.
        self.unrolled: dict[ast.stmt, tuple[str, Block]] = {}
        self.inductions: dict[ast.stmt, Induction] = {}
        # What the user calls the counter of a `while` that has been given another.
        self.names: dict[ast.stmt, str] = {}
        self._taken = set(mentions(body)) if contains(body, Loop) else set()
        body = _replaced(_replaced(body, self._without_counts), _without_assigning_tests)
        self.body = _replaced(_replaced(body, self._without_returns), self._without_breaks)

    def goes_on(self, loop: Loop, counted: bool) -> ast.expr | None:
        """The test at the end of an iteration, if any. That of a `while` is left out where a range has `counted` it."""
        tests = [loop.test] if isinstance(loop, ast.While) and not counted else []
        if loop in self.flags:
            tests.insert(0, ast.UnaryOp(ast.Not(), ast.copy_location(ast.Name(self.flags[loop], ast.Load()), loop)))
        return ast.BoolOp(ast.And(), tests) if tests else None

    def _fresh(self, name: str) -> str:
        self._taken.add(found := fresh(name, self._taken, "_"))
        return found

    def _without_counts(self, node: ast.stmt) -> Block | None:
        """A `for` over `itertools.count` as a `while True`. Only the trace knows if that is what `count` names."""
        if not isinstance(node, Loop):
            return None
        body, orelse = (_replaced(block, self._without_counts) for block in (node.body, node.orelse))
        loop = _with(node, body=body, orelse=orelse)
        if not isinstance(loop, ast.For) or not isinstance(call := loop.iter, ast.Call) or not _looks_like_count(call):
            return [loop]
        value, step = self._fresh("value"), self._fresh("step")
        first = call.args[0] if call.args else ast.Constant(0)
        stride = call.args[1] if len(call.args) == 2 else ast.Constant(1)
        endless = f"while True: ITEM = {value}; {value} = {value} + {step}; BODY"
        counting = [
            *spliced(f"{value}, {step} = FIRST, STRIDE", node, FIRST=first, STRIDE=stride),
            *spliced(endless, node, ITEM=loop.target, BODY=body),
        ]
        is_count = ast.Compare(call.func, [ast.Is()], [ast.Constant(cast(Any, itertools.count))])
        return spliced("if TEST: COUNTING\nelse: LOOP", node, TEST=is_count, COUNTING=counting, LOOP=[loop])

    def _without_returns(self, node: ast.stmt) -> Block | None:
        if not isinstance(node, Loop) or not contains(node.body, ast.Return):
            return None
        which, before, after = self._fresh("returned"), list[ast.stmt](), list[ast.stmt]()

        def leave(loop: Loop, counters: set[str]) -> Loop:
            def change(inner: ast.stmt) -> Block | None:
                if isinstance(inner, Loop) and contains(inner.body, ast.Return):
                    # Its `else` may return too, and then leaves this loop at once.
                    left = _with(leave(inner, counters | _counters(inner)), orelse=_replaced(inner.orelse, change))
                    return [left, *spliced(f"if {which}: break", inner)]
                if not isinstance(inner, ast.Return):
                    return None
                # An inner loop may not run at all, and still its counter needs a value to be carried out.
                kept = {name: self._fresh(f"found_{name}") for name in sorted(counters.intersection(mentions([inner])))}
                before.extend(spliced("\n".join(f"{held} = 0" for held in kept.values()), node))
                restore = spliced("\n".join(f"{name} = {held}" for name, held in kept.items()), inner)
                after.extend(spliced(f"if {which} == {len(after) + 1}: BODY", inner, BODY=[*restore, inner]))
                saves = [f"{held} = {name}" for name, held in kept.items()]
                return spliced("\n".join([*saves, f"{which} = {len(after)}", "break"]), inner)

            return _with(loop, body=_replaced(loop.body, change))

        loop = _with(leave(node, _counters(node)), orelse=_replaced(node.orelse, self._without_returns))
        if _only_returns(node):  # So the last `return` needs no test, and nothing follows it.
            after[-1:] = _branches(after[-1])["body"]
        return [*spliced(f"{which} = 0", node), *before, loop, *after]

    def _without_breaks(self, node: ast.stmt) -> Block | None:
        if not isinstance(node, Loop):
            return None
        counted = _counted(node) if isinstance(node, ast.While) else None
        body, orelse = (_replaced(block, self._without_breaks) for block in (node.body, node.orelse))
        tests = [] if counted is None else counted[1]
        if not tests and not any(isinstance(inner, ast.Break) for inner in _own_level(body)):
            loop = _with(node, body=body, orelse=[])
            if counted is not None:
                self.inductions[loop] = counted[0]
            return [loop, *orelse]
        flag, broke, item = self._fresh("stopped"), self._fresh("broke"), self._fresh("item")
        # Where the test of a `while` stops it, its `else` still runs.
        stop = f"{flag} = {broke} = True\ncontinue" if orelse else f"{flag} = True\ncontinue"
        body = _replaced(body, lambda inner: spliced(stop, inner) if isinstance(inner, ast.Break) else None)
        before = spliced(f"{flag} = {broke} = {item} = False" if orelse else f"{flag} = {item} = False", node)
        after = spliced(f"if not {broke}: BODY", node, BODY=orelse) if orelse else []
        if isinstance(node, ast.While) and counted is not None:
            made = self._counted_while(node, *counted, flag, body, before, after)
        else:
            made = _with(node, body=body, orelse=[])
        made.body = [*spliced(f"{flag} = False", node), *made.body]
        self.flags[made] = flag
        first = [ast.Assign([made.target], ast.Name(item, ast.Load()))] if isinstance(made, ast.For) else []
        first = [ast.fix_missing_locations(ast.copy_location(one, node)) for one in first]
        count = self.inductions[made].name if made in self.inductions else None
        idle = [inner for inner in made.body if count in assigned([inner])]
        self.unrolled[made] = (
            item,
            spliced(f"if not {flag}: BODY\nelse: IDLE", node, BODY=[*first, *made.body], IDLE=idle),
        )
        return [*before, made, *after]

    def _counted_while(
        self, node: ast.While, induction: Induction, tests: list[ast.expr], flag: str, *blocks: Block
    ) -> Loop:
        """A loop with a counter of its own, so that the user's stays where the loop stops."""
        body, before, after = blocks
        name, count = induction.name, self._fresh("count")
        sign = {(1, 0): "<", (1, 1): "<=", (-1, 0): ">", (-1, -1): ">="}[induction.direction, induction.past]
        if tests:
            body = spliced(f"if TEST: BODY\nelse: {flag} = True", node, TEST=node.test, BODY=body)
            if any(isinstance(part, ast.Call) for part in ast.walk(node.test)):  # The last test may have an effect.
                after[:0] = spliced(f"if not {flag} and TEST: pass", node, TEST=node.test)
        before += spliced(f"{count} = {name}", node)
        text = f"while {count} {sign} BOUND:\n {name} = {count}\n {count} = {count} + STEP\n BODY"
        (made,) = spliced(text, node, BOUND=induction.bound, STEP=induction.step, BODY=body)
        assert isinstance(made, ast.While)
        self.names[made] = name
        self.inductions[made] = induction._replace(name=count)
        return made


def _looks_like_count(call: ast.Call) -> bool:
    match call:
        case ast.Call(ast.Name("count") | ast.Attribute(ast.Name(), "count"), given, []):
            return len(given) <= 2 and not any(isinstance(part, ast.Starred) for part in given)
    return False


def _without_assigning_tests(node: ast.stmt) -> Block | None:
    """`while a and (b := c)` as `while a`, with `if not (b := c): break` first in its body."""
    if not isinstance(node, Loop):
        return None
    body, orelse = (_replaced(block, _without_assigning_tests) for block in (node.body, node.orelse))
    loop = _with(node, body=body, orelse=orelse)
    jumps_outwards = any(isinstance(inner, ast.Break | ast.Continue) for inner in _own_level(orelse))
    if isinstance(loop, ast.While) and assigned([loop.test]) and not jumps_outwards:
        parts = _conjuncts(loop.test)
        plain = list(itertools.takewhile(lambda part: not assigned([part]), parts))
        for part in reversed(parts[len(plain) :]):
            loop.body = [*spliced("if not TEST:\n ELSE\n break", node, TEST=part, ELSE=orelse), *loop.body]
        loop.test = ast.copy_location(ast.BoolOp(ast.And(), plain) if plain else ast.Constant(True), loop.test)
        loop.orelse = orelse if plain else []
    return [loop]


def _conjuncts(test: ast.expr) -> list[ast.expr]:
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]


def _only_returns(loop: Loop) -> bool:
    """Whether it is a `while True` with no `break`."""
    is_endless = isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant) and bool(loop.test.value)
    return is_endless and not any(isinstance(node, ast.Break) for node in _own_level(loop.body))


def _with(node: _Statement, **blocks: Block) -> _Statement:
    vars(clone := copy.copy(node)).update(blocks)
    return clone


def _branches(node: ast.stmt) -> dict[str, Block]:
    """The blocks of a statement that are in no loop of its own. A loop's `else` is one."""
    fields = ["orelse"] if isinstance(node, Loop) else ["body", "orelse"] if isinstance(node, ast.If | ast.With) else []
    return {field: block for field in fields if (block := getattr(node, field, None))}


def _replaced(block: Block, change: Callable[[ast.stmt], Block | None]) -> Block:
    """`block` with what `change` gives for each statement, also in its branches. The source's tree is not altered."""
    result: Block = []
    for node in block:
        if (changed := change(node)) is not None:
            result += changed
            continue
        blocks = {field: _replaced(inner, change) for field, inner in _branches(node).items()}
        result.append(_with(node, **blocks) if blocks else node)
    return result


def _own_level(block: Block) -> Iterator[ast.stmt]:
    """The statements whose `break` or `continue` would belong to a loop around `block`."""
    stack = list(block)
    while stack:
        yield (node := stack.pop())
        stack += [inner for branch in _branches(node).values() for inner in branch]


def _counters(loop: Loop) -> set[str]:
    """The variables that plainly hold the loop's position."""
    match loop:
        case ast.For(ast.Name(name), ast.Call(ast.Name("range"))):
            return {name} - assigned(loop.body)
        case ast.For(ast.Tuple([ast.Name(name), _]), ast.Call(ast.Name("enumerate"))):
            return {name} - assigned(loop.body)
        case ast.While() if counted := _counted(loop):
            return {counted[0].name}
    return set()


def _counted(loop: ast.While) -> tuple[Induction, list[ast.expr]] | None:
    """How one part of the loop's test counts its iterations, and the other parts."""
    parts, changing = _conjuncts(loop.test), assigned([loop.test, *loop.body])
    for part in parts:
        if not (isinstance(part, ast.Compare) and len(part.ops) == 1 and type(part.ops[0]) in _SIDES):
            continue
        direction, past = _SIDES[type(part.ops[0])]
        for counter, bound, sign in (part.left, part.comparators[0], 1), (part.comparators[0], part.left, -1):
            step = _step(loop, counter.id) if isinstance(counter, ast.Name) else None
            if isinstance(counter, ast.Name) and step and _is_fixed(bound, changing) and _is_fixed(step, changing):
                induction = Induction(counter.id, bound, step, direction * sign, past * sign)
                return induction, [other for other in parts if other is not part]
    return None


def _step(loop: ast.While, name: str) -> ast.expr | None:
    """What every iteration that reaches its end adds to `name`."""
    changes = [n for n, node in enumerate(loop.body) if name in assigned([node])]
    if len(changes) != 1 or name in assigned([loop.test]):
        return None
    if any(isinstance(node, ast.Continue) for node in _own_level(loop.body[: changes[0]])):
        return None
    found = increment(loop.body[changes[0]])
    return found[1] if found else None


def _is_fixed(value: ast.expr, changing: frozenset[str]) -> bool:
    """Whether `value` is made of variables that stay as they are, their shapes and lengths, and constants."""
    for node in ast.walk(value):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) not in ("len", "min", "max"):
            return False
        if isinstance(node, ast.Subscript) and getattr(node.value, "attr", None) != "shape":
            return False
    return changing.isdisjoint(mentions([value]))
