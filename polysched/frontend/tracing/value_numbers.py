"""Value numbering: whether two expressions were made by the same operations from the same values.

So `x > 0` is one mask however often it is written, and `a[p[i]:p[i + 1]]` is as long as `b[p[i]:p[i + 1]]`.
"""

from polysched.frontend.tracing.recorder import Recorder, axes
from polysched.model.expressions import Checked, Element, Expression, rewrite
from polysched.model.index import TRUE

# Values are compared through so many operations.
_DEEPEST = 8


def numbered(recorder: Recorder, value: Expression) -> Expression:
    """`value`, where each load names what its array holds now. Within one scope, equal results mean equal values."""
    operations, numbers = recorder.operations, recorder.value_numbers

    def memory(key: str) -> str:
        return "" if recorder.storage[key].is_argument else key  # Arguments may overlap.

    def after(end: int, value: Expression, depth: int) -> Expression:
        def load(node: Expression) -> Expression:
            if isinstance(node, Checked):  # The same check on another line has another message.
                return type(node)(node.dtype, node.value, node.valid, "")
            if not isinstance(node, Element):
                return node
            writes = (n for n in reversed(range(end)) if memory(operations[n].target.array) == memory(node.array))
            last = next(writes, None)
            made = None if last is None else operations[last]
            contents: object = node.array, made
            # What was made outside this loop may come from values that an earlier iteration has changed since.
            is_fresh = made is not None and made.kind == "define" and made.scope.loops == recorder.facts.scope.loops
            if last is not None and made and depth and is_fresh:
                source = after(last, made.value, depth - 1)
                if isinstance(source, Element) and (source.subscripts, source.guard) == (axes(len(made.extents)), TRUE):
                    return Element(node.dtype, source.array, node.subscripts, node.guard)  # It is a copy.
                contents = made.extents, source
            return Element(node.dtype, numbers.setdefault(contents, str(len(numbers))), node.subscripts, node.guard)

        return rewrite(value, load)

    return after(len(operations), value, _DEEPEST)
