"""Look for skews, shifts and distributions after which a refused step is legal."""

from collections import deque
from collections.abc import Iterator

from polysched.analysis.witness import place_of
from polysched.errors import Error, IllegalSchedule
from polysched.model.state import State
from polysched.model.tree import Loop, Sequence, chain, shared_loops, walk
from polysched.passes.apply import apply
from polysched.passes.declaration import declaration
from polysched.passes.step import Step

MOST_ATTEMPTS = 24


def find_fix(state: State, step: Step, refusal: IllegalSchedule) -> tuple[Step, ...]:
    """The fewest steps found that are legal themselves and make `step` legal, or none.

    Each candidate mends the pair of instances that the last refusal named, and is then tried for real.
    """
    if not declaration(step.name).mendable:
        return ()
    queue = deque[tuple[tuple[Step, ...], State, IllegalSchedule]]([((), state, refusal)])
    attempts = 0
    while queue:
        fix, current, error = queue.popleft()
        for candidate in dict.fromkeys(_candidates(current, step, error)):
            if (attempts := attempts + 1) > MOST_ATTEMPTS:
                return ()
            mended = None
            try:
                mended = apply(current, candidate).state
                apply(mended, step)
            except Error as again:
                if mended is not None and isinstance(again, IllegalSchedule):
                    queue.append(((*fix, candidate), mended, again))
            else:
                return (*fix, candidate)
    return ()


def _candidates(state: State, step: Step, error: IllegalSchedule) -> Iterator[Step]:
    if error.source is None or error.sink is None or not error.distance:
        return
    if not {error.source.statement, error.sink.statement} <= state.statements.keys():
        return
    if any(tuple(end.iterators) != state.statements[end.statement].iterators for end in (error.source, error.sink)):
        return
    source, sink = (place_of(state, end, error.sizes)[0] for end in (error.source, error.sink))
    common = shared_loops(source, sink)
    if step.name == "fuse":
        later = [loop for loop in sink.loops if loop.name in step.args]
        if later and len(error.distance) > len(common) and error.distance[len(common)] < 0:
            yield Step("shift", later[0].name, -error.distance[len(common)])
        return
    if any(len(loop.dims) > 1 for loop in common):
        return
    moves = list(zip(common, error.distance, strict=False))
    carrier, ahead = next(((loop, n) for loop, n in moves if n), (None, 0))
    if carrier is None:
        return
    if source.leaf is not sink.leaf:
        for loop in common[common.index(carrier) :]:
            if any(isinstance(node, Sequence) for node in walk(loop)):
                yield Step("distribute", loop.name)
    for loop, n in moves:
        if n < 0:
            factor = -(n // ahead)
            yield Step("skew", loop.name, by=carrier.name, factor=None if factor == 1 else factor)
        if n and source.leaf is not sink.leaf:
            yield Step("shift", loop.name, -n, statements=[sink.leaf.statement])
    if step.name in ("bind", "vectorize"):
        yield from _wavefronts(common[: common.index(carrier)], carrier)


def _wavefronts(outer: list[Loop], carrier: Loop) -> Iterator[Step]:
    """An outer loop that also counts the carrier takes its dependences over, if none of its own points backwards."""
    for loop in reversed(outer):
        if carrier in chain(loop):
            yield Step("skew", loop.name, by=carrier.name)
            yield Step("skew", carrier.name, by=loop.name)
