"""What a call does with its caller's containers: it changes those that the function does, and passes parts back."""

from collections.abc import Callable, Iterable
from typing import Any

from polysched.arguments.implicit import ImplicitArrays
from polysched.arguments.trees import map_leaves, parts_of, refill
from polysched.errors import ArgumentError
from polysched.model.signature import ArgumentPart, Signature


def with_parts(
    signature: Signature,
    arguments: Iterable[object],
    run: Callable[[], Any],
    is_outside: Callable[[object], bool] = lambda _: False,
) -> Any:
    """What the function returns, from what `run` gives. `is_outside` says if the function also reads a value there."""
    if signature.changed is None:
        return run()
    parts = parts_of(signature.arguments, arguments)
    for first, second, is_same in signature.identities:
        if (parts[first] is parts[second]) != is_same:
            traced = (
                "one object, and is now given two; pass one, or a deep copy"
                if is_same
                else "two objects, and is now given one; pass a copy"
            )
            raise ArgumentError(f"{signature.name} compares arguments by `is`. It was traced with {traced}")
    changed = [parts[number] for number in signature.changed]
    for container in changed:
        gives_arrays = isinstance(signature.implicit, ImplicitArrays) and signature.implicit.reaches(container)
        if sum(part is container for part in parts) > 1 or gives_arrays or is_outside(container):
            kind = type(container).__name__
            raise ArgumentError(f"{signature.name} changes a {kind} that it also reaches in another way; pass a copy")
    result, *contents = map_leaves(lambda leaf: parts[leaf.number] if isinstance(leaf, ArgumentPart) else leaf, run())
    for container, entries in zip(changed, contents, strict=True):
        refill(container, entries)
    return result
