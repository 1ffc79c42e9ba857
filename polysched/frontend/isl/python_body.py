"""A statement's body in Python, such as `C[i, j] += A[i, k] * B[k, j]`. The interpreter gives it NumPy's meaning."""

import ast
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.inlining import expand
from polysched.frontend.isl.declarations import DeclaredStatement
from polysched.frontend.isl.in_bounds import require_inside
from polysched.frontend.python.control.variables import CallFrame
from polysched.frontend.python.interpreter.execute import Interpreter
from polysched.frontend.python.interpreter.locations import FAULTS, located, quoted
from polysched.frontend.python.outside.guards import Guards
from polysched.frontend.python.syntax.function_info import function_info
from polysched.frontend.tracing.queries import is_array
from polysched.frontend.tracing.recorder import Operation, Recorder
from polysched.frontend.tracing.tracers import Size, Tensor, as_index, size
from polysched.model.arrays import Array
from polysched.model.dtypes import NAMES
from polysched.model.expressions import UFUNCS, Element, where
from polysched.model.index import index
from polysched.model.statements import Assign

# What a body can use beside the program's own names, which come first.
_LIBRARY: dict[str, Any] = {
    **{name: getattr(math, name) for name in ("erf", "erfc", "inf", "nan", "pi")},
    **{name: getattr(np, name) for name in (*sorted(UFUNCS), "where", "clip") if hasattr(np, name)},
    **{dtype.name: dtype.type for dtype in NAMES},
    **{function.__name__: function for function in (abs, bool, float, int, max, min, pow, round)},
    "np": np,
    "numpy": np,
    "math": math,
}
_NODES = (
    ast.Name, ast.Constant, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call, ast.Attribute,
    ast.Subscript, ast.Tuple,
)  # fmt: skip


def assignment(
    declared: DeclaredStatement,
    recorder: Recorder,
    names: Mapping[str, Any],
    arrays: Mapping[str, Array],
    scalars: Mapping[str, Operation],
) -> Assign:
    """The body as one assignment, in the recorder's scope. `scalars` define the storage of the scalars in `names`."""
    target, value = _parsed(declared)
    start = len(recorder.operations)
    iterators = {name: size(recorder, index(name)) for name in declared.iterators}
    _Body(recorder, declared, {**_LIBRARY, **names, **iterators}, arrays).run(target, value)
    *steps, store = recorder.operations[start:]
    if store.extents or any(step.kind != "define" or step.extents for step in steps):
        raise ArgumentError(f"the body of {declared.name} works on whole arrays; give each array its subscripts")
    definitions = {**scalars, **{step.target.array: step for step in steps}}
    element, result, *valid = expand(store, definitions)
    assert isinstance(element, Element)
    return Assign(element, where(valid[0], result, element) if valid else result)


def _parsed(declared: DeclaredStatement) -> tuple[ast.expr, ast.expr]:
    """The target and the value."""
    what = f"the body of {declared.name}"
    try:
        block = ast.parse(declared.text.strip()).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else "it is too deep or is not text"
        raise ArgumentError(f"{what} is not Python ({reason}). C is given as code, with reads and writes") from None
    match block:
        case [ast.Assign(targets=[ast.Subscript() | ast.Name() as target], value=value)]:
            pass
        case [ast.AugAssign(target=ast.Subscript() | ast.Name() as target) as update]:
            value = ast.copy_location(ast.BinOp(target, update.op, update.value), update)
        case _:
            raise ArgumentError(f"{what} must be one assignment to an element, such as `y[i] += x[i]`")
    for node in (*ast.walk(target), *ast.walk(value)):
        private = isinstance(node, ast.Attribute) and node.attr.startswith("_")
        if isinstance(node, ast.expr) and (private or not isinstance(node, _NODES)):
            hint = "A body has scalars only."
            raise Unsupported(quoted(node), file=f"<{declared.name}>", line=node.lineno, hint=hint)
    return target, value


class _Body(Interpreter):
    def __init__(
        self, recorder: Recorder, declared: DeclaredStatement, names: Mapping[str, Any], arrays: Mapping[str, Array]
    ) -> None:
        super().__init__(recorder, Guards())
        self.declared, self.names, self.arrays = declared, names, arrays
        empty = ast.parse("lambda: None", mode="eval").body
        assert isinstance(empty, ast.Lambda)
        # A frame belongs to a function. A body's names are all its own, so it never looks into this one.
        self.frame = CallFrame(lambda: None, function_info(empty), frozenset())  # type: ignore[arg-type]

    def run(self, target: ast.expr, value: ast.expr) -> None:
        result = self.evaluate(value)
        owner = self.evaluate(target.value if isinstance(target, ast.Subscript) else target)
        key = self.evaluate(target.slice) if isinstance(target, ast.Subscript) else ()
        if not is_array(owner) or owner.storage.key not in self.arrays:
            raise ArgumentError(f"the body of {self.declared.name} assigns to {quoted(target)}, which is in no array")
        self.check(owner, key)
        try:
            # A copy, so that `s = s` is recorded like any other assignment.
            owner[key] = result[()] if is_array(result) and not result.ndim else result
        except (Unsupported, *FAULTS) as error:
            raise self.locate(error, target) from error.__cause__

    def load(self, name: str) -> Any:
        if name not in self.names:
            raise ArgumentError(
                f"the body of {self.declared.name} uses {name}, which is no array, scalar, size or function, "
                f"and none of its iterators ({', '.join(self.declared.iterators)})"
            )
        return self.names[name]

    def locate(self, error: Exception, node: ast.expr | ast.stmt) -> Exception:
        return located(error, f"<{self.declared.name}>", node.lineno, lambda: quoted(node))

    def subscript(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, Tensor) and owner.storage.key in self.arrays:
            self.check(owner, key)
        return super().subscript(owner, key)

    def check(self, owner: Tensor, key: Any) -> None:
        """A subscript that is not affine, or that depends on data, is left to be checked as the program runs."""
        array, items = self.arrays[owner.storage.key], key if isinstance(key, tuple) else (key,)
        if len(items) != len(array.shape) or not owner.is_whole:
            raise ArgumentError(f"the body of {self.declared.name} gives {len(items)} subscripts to {array}")
        forms = [self.facts.affine(as_index(item)) if isinstance(item, Size | int) else None for item in items]
        require_inside(self.facts, self.declared, array, [at if at and at.is_affine else None for at in forms])
