"""A check of the two instances that a refusal names."""

import islpy as isl

from polysched.model.affine import to_set
from polysched.model.index import Index, all_of, equal, index


def check_witness(schedule, refusal):
    """Both instances exist at the refusal's sizes, they touch its element, and the source runs first in `schedule`.

    It evaluates subscripts and the exported tree at the two points, and asks nothing of the dependence analysis.
    """
    state, times, touched = schedule._state, [], []
    for instance in refusal.source, refusal.sink:
        statement, values = state.statements[instance.statement], refusal.sizes | instance.iterators
        assert tuple(instance.iterators) == statement.iterators, f"{instance} has other iterators"
        fixed = all_of(*(equal(index(name), value) for name, value in values.items()))
        point = to_set(fixed, statement.name, statement.iterators).intersect_params(state.sizes.context)
        assert not point.is_empty() and point.is_subset(statement.domain), f"{instance} does not exist"
        time = isl.UnionSet.from_set(point).apply(schedule.tree.get_map()).sample_point()
        times.append([time.get_coordinate_val(isl.dim_type.set, n).to_python() for n in range(_rank(time))])
        touched.append([a.writes for a in statement.accesses if _reaches(a, values, refusal)])
    assert all(touched) and any(touched[0] + touched[1]), "the two instances do not conflict"
    assert times[0] < times[1], "the source does not run first"


def _rank(point):
    return point.get_space().dim(isl.dim_type.set)


def _reaches(access, values, refusal):
    """A subscript that is data may reach any position."""
    if access.array != refusal.array or not access.element.guard.evaluate(values):
        return False
    pairs = zip(access.element.subscripts, refusal.element, strict=True) if refusal.element is not None else ()
    return all(not isinstance(subscript, Index) or subscript.evaluate(values) == at for subscript, at in pairs)
