"""The dependences beside a plain enumeration of instances, on random programs after random steps."""

import inspect
import random
from contextlib import suppress

import islpy as isl
import networkx as nx
import pytest

import polysched as ps
from polysched.analysis.dependences import dependences, last_writers
from polysched.model.index import Index
from polysched.polyhedra.names import unescape
from polysched.polyhedra.sets import IN, OUT, at_sizes, enumerated, maps_of
from polysched.testing.interpreter import instance_order
from polysched.testing.random_programs import AXES, function_of, random_program
from polysched.testing.random_steps import REFUSALS, random_step
from tests.support.orders import random_ordered
from tests.support.updates import SPECIFICATIONS, random_updates

EXTENTS = {"m": 4, "n": 5}
KINDS = ["split_tail"] * 4 + ["split", "tile", "reorder", "skew", "shift", "reverse", "fuse", "distribute", "move"]


def pairs_of(relation, sizes):
    names = [unescape(relation.get_tuple_name(side)) for side in (IN, OUT)]
    rank, rows = relation.dim(IN), enumerated(at_sizes(relation.wrap(), sizes))
    return {((names[0], tuple(row[:rank])), (names[1], tuple(row[rank:]))) for row in rows}


def by_enumeration(state, order, sizes):
    """Each read's last write, by statement and access, and all the direct dependences. Gathers are left out."""
    writer, readers, flows, direct = {}, {}, {}, set()
    for instance in order:
        statement = state.statements[instance[0]]
        values = sizes | dict(zip(statement.iterators, instance[1], strict=True))
        for access in statement.accesses:
            subscripts = access.element.subscripts
            if not all(isinstance(s, Index) for s in subscripts) or not access.element.guard.evaluate(values):
                continue
            cell = access.array, *(s.evaluate(values) for s in subscripts)
            earlier = [writer[cell]] if cell in writer else []
            if access.writes:
                earlier += readers.pop(cell, [])
                writer[cell] = instance
            else:
                readers.setdefault(cell, []).append(instance)
                flows.setdefault((statement, access), set()).update((instance, source) for source in earlier)
            direct.update((source, instance) for source in earlier if source != instance)
    return flows, direct


def check(state):
    sizes = state.sizes.complete({})
    order = instance_order(state, sizes)
    flows, direct = by_enumeration(state, order, sizes)
    for (statement, access), expected in flows.items():
        if access.array in state.written:
            relations, exact = last_writers(state, statement, access)
            found = set().union(*(pairs_of(relation, sizes) for relation in maps_of(relations)))
            assert found == expected if exact else found >= expected

    stated = set().union(*(pairs_of(dependence.relation, sizes) for dependence in dependences(state)))
    time = {instance: n for n, instance in enumerate(order)}
    assert all(time[source] < time[sink] for source, sink in stated)
    graph = nx.DiGraph(stated)
    graph.add_nodes_from(order)
    assert all(nx.has_path(graph, *pair) for pair in direct - stated)


def check_after_steps(rng, program):
    schedule = program.schedule()
    check(schedule._state)
    for kind in rng.choices(KINDS, k=4):
        if step := random_step(rng, schedule, kind):
            with suppress(*REFUSALS):
                schedule = schedule.apply(step)
    print(*schedule.steps)
    check(schedule._state.as_source())  # The dependences now come from the new tree.


@pytest.mark.parametrize("seed", range(20))
def test_updates_in_place(seed):
    print(source := random_updates(rng := random.Random(seed)))
    check_after_steps(rng, ps.trace(function_of(source), *SPECIFICATIONS))


# In the last three, isl's own search loses writes.
@pytest.mark.parametrize("seed", [*range(9), 116, 130, 137])
def test_piecewise_orders(seed):
    print(case := random_ordered(rng := random.Random(seed)))
    check_after_steps(rng, case.program())


@pytest.mark.parametrize("seed", range(8))
def test_loop_nests(seed):
    print(case := random_program(rng := random.Random(seed)))
    small = []
    for name, text in zip(inspect.signature(case.function).parameters, case.specifications, strict=True):
        small.append(f"{text.partition('[')[0]}[{','.join(str(EXTENTS[axis]) for axis in AXES[name])}]")
    check_after_steps(rng, ps.trace(case.function, *small))


@pytest.mark.parametrize("seed", range(4))
def test_where_isl_fails_to_find_the_last_write(seed, monkeypatch):
    def refuse(info, sources):
        if not sources.is_empty():
            raise isl.Error("planted")
        return info

    monkeypatch.setattr(isl.UnionAccessInfo, "set_must_source", refuse)
    check(random_ordered(random.Random(seed)).program()._state)
