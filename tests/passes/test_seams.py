"""Each guard of the check of `Seams` refuses a fault that is planted for it in what `split_recurrence` has made."""

from dataclasses import replace

import pytest

import polysched as ps
from polysched.analysis.folds import converted
from polysched.analysis.recurrences.chunks import CHUNK
from polysched.model.dtypes import FLOAT32, FLOAT64
from polysched.model.expressions import Apply, Element
from polysched.model.index import ZERO, index
from polysched.model.statements import Assign
from polysched.model.tree import parts_of, replaced, sequence, statement_names
from polysched.passes.declaration import declaration
from polysched.passes.rewrites import split_recurrence
from polysched.passes.verify import verify


def smoothed(x, y, z):
    z[0] = x[0]
    s = x[0]
    for t in range(len(x)):
        s = s * 0.5 + x[t]
        y[t] = s


def unsplit():
    return ps.trace(smoothed, "f32[N]", "f32[N]", "f32[1]").schedule()


@pytest.fixture(scope="module")
def split():
    return declaration("split_recurrence").run(unsplit()._state, "t", 3, 2, 2).state


def claim_of(state):
    return state.unproved[1].assumes[0]


def claiming(state, **changes):
    before, rewrite = state.unproved
    return replace(state, unproved=(before, replace(rewrite, assumes=[replace(claim_of(state), **changes)])))


def writer_of(state, array):
    return next(one for one in state.statements.values() if one.body.target.array == array)


def with_body(state, statement, body):
    return replace(state, statements={**state.statements, statement.name: replace(statement, body=body)})


def doubling(state, array):
    statement = writer_of(state, array)
    value = statement.body.value
    return with_body(state, statement, Assign(statement.body.target, Apply(value.dtype, "add", (value, value))))


def changes_a_statement_outside(state):
    return doubling(state, "z")


def changes_an_old_temporary(state):
    return replace(state, arrays={**state.arrays, "s": replace(state.arrays["s"], shape=(index(1),), strides=(ZERO,))})


def notes_misses_in_an_old_array(state):
    return claiming(state, temporaries={**claim_of(state).temporaries, "missed": "z"})


def notes_misses_in_another_temporary(state):
    return claiming(state, temporaries={**claim_of(state).temporaries, "missed": "missed_any"})


def changes_a_checked_statement(state):
    return doubling(state, "y")


def runs_a_chunk_backwards(state):
    (place,) = state.places_of(writer_of(state, "y").name)
    terms = place.loops[-1]
    backwards = replace(terms, dims=({name: value.neg() for name, value in terms.dims[0].items()},))
    return replace(state, tree=replaced(state.tree, terms, backwards))


def parts_the_statements_of_a_phase(state):
    (place,) = state.places_of(writer_of(state, "y").name)
    terms = place.loops[-1]

    def alone(number, part):
        return replace(
            terms, name=f"part{number}", dims=({x: terms.dims[0][x] for x in statement_names(part)},), child=part
        )

    parts = sequence(alone(number, part) for number, part in enumerate(parts_of(terms.child)))
    return replace(state, tree=replaced(state.tree, terms, parts))


def joins_two_phases(state):
    *earlier, tiles, repair = parts_of(state.tree)
    both = replace(tiles, dims=(tiles.dims[0] | repair.dims[0],), child=sequence([tiles.child, repair.child]))
    return replace(state, tree=sequence([*earlier, both]))


def predicts_into_an_argument(state):
    statement = writer_of(state, "s_starts")
    return with_body(state, statement, Assign(writer_of(state, "z").body.target, statement.body.value))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (changes_a_statement_outside, "are not all that has taken the place"),
        (changes_an_old_temporary, "are not all that has taken the place"),
        (notes_misses_in_an_old_array, "temporaries of their own"),
        (notes_misses_in_another_temporary, "temporaries of their own"),
        (changes_a_checked_statement, "is not the step"),
        (runs_a_chunk_backwards, "is not the step"),
        (parts_the_statements_of_a_phase, "is not the step"),
        (joins_two_phases, "runs two of their phases"),
        (predicts_into_an_argument, "writes more than a prediction"),
    ],
)
def test_the_fault_is_refused(split, fault, message):
    with pytest.raises(ps.InternalError, match=message):
        verify(split.unproved[0], fault(split))


def test_the_step_itself_is_accepted(split):
    verify(split.unproved[0], split)


@pytest.mark.parametrize("read", [Element(FLOAT32, "y", (ZERO,)), Element(FLOAT64, "s_tile_starts", (CHUNK,))])
def test_a_tiles_prediction_may_read_nothing_that_changes_inside_the_tile(monkeypatch, read):
    """The rows match the claim, so only the guard on predictions stands in the way."""

    class Faulty(split_recurrence.Predictor):
        def __init__(self, *args):
            super().__init__(*args)
            self.by_tile = dict.fromkeys(self.by_tile, converted(read, FLOAT32))

    monkeypatch.setattr(split_recurrence, "Predictor", Faulty)
    with pytest.raises(ps.InternalError, match="between its check and its use"):
        unsplit().split_recurrence("t", 3, 2, 2)
