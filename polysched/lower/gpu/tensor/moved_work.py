"""Work that is done at another time, or by another thread, than its variables say."""

from collections.abc import Mapping
from dataclasses import replace

from polysched.analysis.spans import without
from polysched.lower.lowered import Work
from polysched.model.affine import to_sizes
from polysched.model.index import Index, all_of, equal, index
from polysched.model.statements import substituted


def moved(work: Work, values: Mapping[str, Index]) -> Work:
    """What `work` does when some variables have these `values`, which may be in terms of those same variables."""
    earlier = {name: f"@earlier.{name}" for name in values}
    renamed = all_of(*(equal(index(name), index(earlier[name])) for name in values))
    given = all_of(*(equal(index(earlier[name]), value) for name, value in values.items()))
    where = without(work.where.intersect(to_sizes(renamed)), values).intersect(to_sizes(given))
    return replace(work, bodies=(substituted(work.bodies[0], values),), where=without(where, earlier.values()))
