"""Reading variables, and assigning to names, items and attributes."""

import ast
import operator
from abc import abstractmethod
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.python.control.variables import UNASSIGNED, CallFrame, PartlyAssigned, resolved
from polysched.frontend.python.interpreter.call_dispatch import CallDispatcher, check_operands
from polysched.frontend.python.interpreter.locations import quoted
from polysched.frontend.python.outside.guards import MISSING
from polysched.frontend.tracing.conversions import read
from polysched.frontend.tracing.iteration_spaces import Elements
from polysched.frontend.tracing.optional import OrNone
from polysched.frontend.tracing.queries import is_array
from polysched.frontend.tracing.refusals import Outright, way_round_syntax
from polysched.frontend.tracing.tracers import Masked, Tensor, Tracer
from polysched.model.dtypes import BOOL
from polysched.model.index import equal
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.frontend.python.interpreter import numba_calls

ARITHMETIC = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and",
    ast.BitOr: "or", ast.BitXor: "xor",
}  # fmt: skip
_PASS_IT = "Pass it as an argument."


class Assigner(CallDispatcher):
    frame: CallFrame

    @abstractmethod
    def evaluate(self, node: ast.expr) -> Any: ...

    def operands(self, operation: ast.operator, left: Any, right: Any) -> tuple[Any, Any]:
        check_operands(left, right)
        return numba_calls.widened(self, operation, left, right) if self.is_under_numba else (left, right)

    def load(self, name: str) -> Any:
        frame: CallFrame | None = self.frame
        while frame is not None:
            if name in frame.locals:
                if name not in frame.variables:
                    raise NameError(f"{name} is read before it is assigned.")
                if not isinstance(held := frame.variables[name], PartlyAssigned):
                    return value.narrowed() if isinstance(value := resolved(held), OrNone) else value
                self.recorder.assertion(read(self.recorder, held.when, BOOL), f"`{name}` is read before it is assigned")
                if frame is self.frame and frame.scope is self.facts.scope:  # From here on it has its value.
                    frame.variables[name] = held.value
                return held.value
            frame = frame.parent
        function = self.frame.function
        if name in function.__code__.co_freevars and function.__closure__:
            value = self.guards.cell(function.__closure__[function.__code__.co_freevars.index(name)], name)
        else:
            value = self.guards.global_name(function, name)
        if value is MISSING:
            raise NameError(f"{name} is not defined.")
        return value

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name():
                self.frame.assign(target.id, value)
            case ast.Subscript():
                owner = self.evaluate(target.value)
                if self.is_under_numba and is_array(owner) and owner.dtype.kind in "iu":
                    value = numba_calls.wrapped(self, value, owner.dtype.type)
                self._store(owner, self.evaluate(target.slice), value)
            case ast.Attribute():
                self.set_attribute(self.evaluate(target.value), target.attr, value)
            case ast.Tuple() | ast.List():
                self._unpack(target.elts, value)
            case _:
                raise Outright(f"assigning to {quoted(target)}", hint=way_round_syntax(target))

    def _check_not_constant(self, target: Any) -> None:
        """A write to a constant array starts the trace again if the array can be an argument, and is else refused."""
        if isinstance(target, np.ndarray):
            self.recorder.ask_to_write(target)
            raise Outright("writing to an array that the function neither made nor was given", hint=_PASS_IT)

    def _store(self, owner: Any, key: Any, value: Any) -> None:
        self._check_not_constant(owner)
        if not isinstance(owner, Tensor | Masked | Elements):
            is_there = type(owner) is list or (isinstance(owner, dict) and self.wrap(key) in owner)
            if is_array(value) and is_there and self.unwrap(self.subscript(owner, key)) is value:
                return  # `owner[key] += 1` has written in place.
            self.check_assignable(owner)
        owner[self.wrap(key)] = self.wrap(value)

    def delete(self, target: ast.expr) -> None:
        if isinstance(target, ast.Name):
            self.assign(target, UNASSIGNED)
        elif isinstance(target, ast.Subscript) and type(owner := self.evaluate(target.value)) in (list, dict):
            self.check_mutable(owner)
            del owner[self.wrap(self.evaluate(target.slice))]
        else:
            raise Outright(f"deleting {quoted(target)}", hint="Make a new object without it, or use np.delete.")

    def _unpack(self, targets: list[ast.expr], value: Any) -> None:
        stars = [n for n, target in enumerate(targets) if isinstance(target, ast.Starred)]
        is_one_row_each = is_array(value) and value.ndim and not stars
        if is_one_row_each and self.facts.require("unpacking", equal(value.extents[0], len(targets))):
            items = [value[n] for n in range(len(targets))]
        else:
            items = list(self.iterate(value))
        if stars and (spare := len(items) - len(targets) + 1) >= 0:
            items[stars[0] : stars[0] + spare] = [self.own(items[stars[0] : stars[0] + spare])]
        if len(items) != len(targets):
            raise ValueError(f"{len(items)} values go to {len(targets)} targets.")
        for target, item in zip(targets, items, strict=True):
            self.assign(target.value if isinstance(target, ast.Starred) else target, item)

    def update(self, node: ast.AugAssign) -> None:
        def updated(old: Any) -> Any:
            check_operands(old, value := self.evaluate(node.value))
            if isinstance(node.target, ast.Name):  # An element keeps its dtype anyway.
                old, value = self.operands(node.op, old, value)
            self._check_not_constant(old)
            if hasattr(type(old), f"__i{ARITHMETIC[type(node.op)]}__") and not isinstance(old, Tracer):
                self.check_mutable(old)
            else:
                old = self.wrap(old)
            return getattr(operator, f"__i{ARITHMETIC[type(node.op)]}__")(old, self.wrap(value))

        if isinstance(node.target, ast.Attribute):
            owner = self.evaluate(node.target.value)
            self.set_attribute(owner, node.target.attr, updated(self.unwrap(self.attribute(owner, node.target.attr))))
            return
        if isinstance(node.target, ast.Name) and node.target.id in self.frame.info.outer:
            if not is_array(old := self.evaluate(node.target)) or updated(old) is not old:
                hint = "Pass the value in, and return the new one."
                raise Unsupported(f"assigning to `{node.target.id}`, which is global or nonlocal,", hint=hint)
            return
        if not isinstance(node.target, ast.Subscript):
            self.assign(node.target, updated(self.evaluate(node.target)))
            return
        owner, key = self.evaluate(node.target.value), self.evaluate(node.target.slice)
        self._store(owner, key, updated(self.unwrap(self.subscript(owner, key))))
