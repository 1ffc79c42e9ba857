"""Cut a program into routines, of which equal ones are kept once."""

from dataclasses import replace

from polysched.analysis.forms import is_plain
from polysched.analysis.pieces import Piece, pieces
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.state import RoutineCall, State
from polysched.model.tree import parts_of, sequence, statement_names
from polysched.passes.declaration import declare
from polysched.passes.site import Offers, Site


def _offers(_: Site) -> Offers:
    """The explorer shows one tree, so it does not offer routines."""
    return iter(())


@declare(_offers)
def extract(state: State, *starts: str) -> State:
    """Cut the program ahead of the outermost nests of the statements `starts`, into calls of routines.

        h = tanh(x @ a)             routine 0:  h = tanh(x @ a)
        y = tanh(h @ b)      ->     call 0
                                    call 0 with h for x, b for a, y for h

    Pieces that differ only in the names of their arrays call one routine, which is scheduled and compiled once.
    A further step goes to the routine whose loops it names, or to the one that `within` gives it. Legal if no loop is
    bound or marked yet.
    """
    if unknown := [name for name in starts if not isinstance(name, str) or name not in state.statements]:
        raise ArgumentError(f"there is no statement {unknown[0]!r}", argument="starts")
    if not is_plain(state):
        raise IllegalSchedule("needs a tree of serial loops with no marks")
    firsts: dict[object, tuple[int, Piece]] = {}
    calls = []
    for piece in pieces(state, {state.nests[name][0] for name in starts}):
        number, first = firsts.setdefault(piece.kind, (len(firsts), piece))
        calls.append(RoutineCall(number, piece.nests, dict(zip(first.arrays, piece.arrays, strict=True))))
    routines = tuple(_routine(state, number, piece) for number, piece in firsts.values())
    return replace(state, routines=routines, calls=tuple(calls))


def _routine(state: State, number: int, piece: Piece) -> State:
    tree = sequence(parts_of(state.tree)[piece.nests.start : piece.nests.stop])
    statements = {name: state.statements[name] for name in statement_names(tree)}
    arrays = {name: piece.arrays[name] for name in state.arrays if name in piece.arrays}
    signature = replace(state.signature, name=f"{state.signature.name}_routine{number}")
    return state.as_source(signature=signature, arrays=arrays, statements=statements, tree=tree).on(state.device)
