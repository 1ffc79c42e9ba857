"""Turn a failed proof into a refusal that names a reader, a writer and an element, at the smallest sizes."""

from collections.abc import Sequence
from typing import NamedTuple

import islpy as isl

from polysched.errors import IllegalSchedule, Instance
from polysched.model.index import Index
from polysched.model.rewrite import Origin, Untouched
from polysched.model.statements import Statement
from polysched.passes.proof.sources import Source, Tracker
from polysched.passes.proof.window import RESULT
from polysched.polyhedra.names import unescape
from polysched.polyhedra.sets import IN, smallest_point


class Mismatch(NamedTuple):
    """The instances that would wrongly "see" a source, or "miss" it. `pairs` leads from them to its coordinates."""

    verb: str
    source: Source
    pairs: isl.Map


def refusal(
    tracker: Tracker,
    reader: Statement,
    origin: Origin | Untouched,
    mismatch: Mismatch,
    array: str,
    subscripts: Sequence[Index],
) -> IllegalSchedule:
    """`reader` is a new statement, and `subscripts` are in its terms. The refusal speaks of the old ones."""
    arrays = {**tracker.window.new.arrays, **tracker.window.old.arrays}
    old, (verb, source, pairs) = tracker.window.old, mismatch
    parameters, point = smallest_point(tracker.window.new.sizes.given(pairs).wrap())
    values = dict.fromkeys(tracker.window.new.sizes.names, 0) | {unescape(x): n for x, n in parameters.items()}
    values |= dict(zip(reader.iterators, point, strict=False))

    def instance(name: str, coordinates: Sequence[int]) -> Instance:
        return Instance(name, dict(zip(old.statements[name].iterators, coordinates, strict=False)))

    is_known = all(at.variables <= values.keys() for at in subscripts) and not arrays[array].overlap
    element = tuple(at.evaluate(values) for at in subscripts) if is_known else None
    place = f"{array}{list(element or ()) or ''}"
    sink = writer = None
    if isinstance(origin, Origin) and not origin.statement.startswith(RESULT):
        sink = instance(origin.statement, [at.evaluate(values) for at in origin.point])
    if source.kind == "written":
        writer = instance(str(source.name), point[pairs.dim(IN) :])
        what = f"what {writer} writes to {place}"
    else:
        what = f"what {place} held before" if source.kind == "initial" else f"a value of {place} that is {source.kind}"
    return IllegalSchedule(
        f"{tracker.rewrite.refusal} {array}",
        detail=f"{sink or 'The result'} would {verb} {what}.",
        array=array,
        element=element,
        source=writer,
        sink=sink,
        sizes={name: values[name] for name in old.sizes.names if name in map(unescape, parameters)},
    )
