"""What the last iteration of a loop leaves in a variable that the loop does not carry.

for i in range(n):
    row = a[i]          ->        row is a[n - 1]
return row
"""

from dataclasses import replace
from functools import partial
from typing import Any

from polysched.arguments.snapshots import frozen, opaque_in
from polysched.arguments.trees import built, opened
from polysched.errors import Unsupported
from polysched.frontend.python.control.carried_arrays import CarriedArrays
from polysched.frontend.python.control.variables import Deferred, Unreadable
from polysched.frontend.tracing.facts import SourceLoop
from polysched.frontend.tracing.iteration_spaces import IterationSpace
from polysched.frontend.tracing.optional import OrNone
from polysched.frontend.tracing.tracers import Size, Tensor, size
from polysched.frontend.tracing.unions import with_parts
from polysched.model.index import Index, equal, index


def last_value(space: IterationSpace, loop: SourceLoop, arrays: CarriedArrays, name: str, value: Any) -> Any:
    """`value` is that of the variable `name` at the end of the body of `loop`, which must have had an iteration."""
    recorder, facts, of_part = space.recorder, space.recorder.facts, partial(last_value, space, loop, arrays, name)
    hint = "Give it a value before the loop."
    refusal = Unsupported(f"reading `{name}` after the loop that assigns it", hint=hint)
    if not facts.require(f"reading {name} after its loop", space.is_entered):
        raise refusal
    last = {loop.iterator: space.last}
    if isinstance(value, Deferred):
        # An inner loop's last value: it must have run in the last iteration of this one.
        scope = facts.scope
        if loop.iterator in scope.iterators:
            raise refusal
        loops = (*scope.loops, loop)
        checkpoint = len(recorder.operations)
        with facts.inside(replace(scope, loops=loops).where(equal(index(loop.iterator), space.last))):
            value = value.load()
        if len(recorder.operations) > checkpoint:
            raise refusal
    if isinstance(value, OrNone):
        return replace(value, value=of_part(value.value), when=of_part(value.when))
    if isinstance(value, Unreadable) or arrays.holds(value):
        raise refusal

    def in_the_last(part: Size | Tensor) -> Any:
        if isinstance(part, Size):
            return size(recorder, part.value.substitute(last), part.boolean)
        indices = [subscript for subscript in part.subscripts if isinstance(subscript, Index)]
        if len(indices) < len(part.subscripts) or any(loop.iterator in n.variables for n in part.storage.extents):
            raise refusal
        part.storage.pinned = True
        extents, subscripts = (tuple(n.substitute(last) for n in each) for each in (part.extents, indices))
        return replace(part, extents=extents, subscripts=subscripts, lens=part.lens and part.lens.moved(last))

    if isinstance(value, Size | Tensor):
        return with_parts(value, in_the_last)
    owned = recorder.ownership
    is_made_inside = loop.iterator in (owned.scope_of(value) or facts.scope).iterators
    if (isinstance(value, tuple) or is_made_inside) and opaque_in(frozen(value)) and (found := opened(value)):
        return owned.seal(built(found[0], [of_part(owned.unwrap(item)) for item in found[1]]))
    if callable(value) or opaque_in(frozen(value)):  # It may hold a value of the iterator.
        raise refusal
    return value
