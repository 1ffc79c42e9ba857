"""Code that the trace has written out many times is scheduled and compiled once.

Independent copies, such as the heads of an attention or the clusters of a k-means, become a loop. Copies that follow
from one another, such as layers, become the calls of a routine. Neither is done to code that fuses: a copy must hold a
reduction, and routines are cut only around products, where a kernel would end anyway.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise

from polysched.analysis.copies import Run, runs
from polysched.analysis.exits import is_endless
from polysched.analysis.forms import form_of, is_plain
from polysched.analysis.pieces import Piece, pieces
from polysched.analysis.spans import is_longer
from polysched.auto.nests import name_of
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.auto.strategy import run
from polysched.model.expressions import variables_of
from polysched.model.index import ONE
from polysched.model.state import State
from polysched.model.statements import Assign, Statement
from polysched.model.tree import Node, parts_of, statement_names
from polysched.passes.rewrites.write_out import MOST_TERMS

FEWEST_COPIES = 3
# The statements that must be saved: by a loop, and by routines.
ROLLING_SAVES, EXTRACTING_SAVES = 8, 24


def share_repeats(plan: Plan) -> None:
    while run(plan, roll_copies, [plan.state.tree]):
        pass
    run(plan, extract_routines, [plan.state.tree])


def count_without_repeats(state: State) -> int:
    """The statements that `auto` would have to schedule."""
    share_repeats(plan := Plan(state, {}))
    return sum(len(part.statements) for part in plan.state.routines or [plan.state])


def roll_copies(plan: Plan, _: Node) -> Candidates:
    state, stacked = plan.state, dict[str, tuple[str, ...]]()
    nests = {}
    for found in runs(state, FEWEST_COPIES) if is_plain(state) else ():
        members = {name: family for family in found.families for name in family}
        if _is_worth_rolling(state, found) and all(stacked.get(name, own) == own for name, own in members.items()):
            nests[name_of(found.copies[0][0])] = len(found.copies[0])
            stacked |= members
    if nests:
        why = "These nests are independent copies of one another, which one loop runs side by side."
        yield Candidate("Each copy of repeated nests is scheduled by itself", Plan.take, "roll", nests, why=why)


def _is_worth_rolling(state: State, found: Run) -> bool:
    """Not with a loop that only data ends, which would wait for the slowest copy. Nor lone short sums, which fuse."""
    first = found.copies[0]
    statements = [state.statements[name] for nest in first for name in statement_names(nest)]
    if len(statements) * (len(found.copies) - 1) < ROLLING_SAVES:
        return False
    if any(is_endless(state, loop) for nest in first for loop in nest.contents.loops.values()):
        return False
    sums = [one for one in statements if _summed(one).intersection(one.iterators[len(found.around) :])]
    innermost = (state.places_of(one.name)[0].loops[-1:] for one in sums)
    return bool(sums) and (len(first) > 1 or any(is_longer(state, loops, MOST_TERMS) for loops in innermost))


def extract_routines(plan: Plan, tree: Node) -> Candidates:
    state, nests = plan.state, parts_of(tree)
    if len(state.statements) <= EXTRACTING_SAVES or not is_plain(state):
        return
    found = pieces(state, _needed_cuts(pieces(state, _barriers(state))))
    sizes = {piece.kind: sum(len(nests[n].contents.leaves) for n in piece.nests) for piece in found}
    if len(state.statements) - sum(sizes.values()) >= max(EXTRACTING_SAVES, len(state.statements) // 4):
        starts = [statement_names(nests[piece.nests.start])[0] for piece in found[1:]]
        why = f"The {len(found)} pieces are of {len(sizes)} kinds, and each kind is scheduled and compiled once."
        yield Candidate("Each layer is scheduled by itself", Plan.take, "extract", *starts, why=why)


def _barriers(state: State) -> Iterator[int]:
    """The positions of the outermost nests that would not fuse with those before them.

    A product reads each element of an earlier result many times. The next reduction needs whole rows of the product.
    """
    written, follows_product = set[str](), False
    for position, nest in enumerate(parts_of(state.tree)):
        sums = [state.statements[name] for name in statement_names(nest) if _summed(state.statements[name])]
        reused = {array for statement in sums for array in _reused(state, statement)}
        if reused & written or (sums and follows_product):
            yield position
        follows_product = bool(reused) if sums else follows_product
        written |= form_of(state, nest).written


def _reused(state: State, statement: Statement) -> set[str]:
    """The arrays that a sum goes through once for each of many results."""
    *reads, target = (access.element for access in statement.accesses if access.element)
    axes = zip(target.static_subscripts, state.arrays[target.array].shape, strict=True)
    results = {x for at, extent in axes if extent != ONE for x in at.variables if x in statement.iterators}
    summed = _summed(statement)
    return {read.array for read in reads if summed & variables_of(read) and not results <= variables_of(read)}


def _summed(statement: Statement) -> set[str]:
    """The iterators along which a statement updates one element from others."""
    assert isinstance(statement.body, Assign)
    target = statement.body.target
    reads = [access.element for access in statement.accesses[:-1] if access.element]
    if target not in reads:
        return set()
    return {name for read in reads for name in variables_of(read) if name in statement.iterators} - variables_of(target)


def _needed_cuts(found: Sequence[Piece]) -> list[int]:
    """Two kinds that only ever come together, as any two that come once do, are one piece."""
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(piece.kind, len(numbers)) for piece in found]
    counts, pairs = Counter(kinds), Counter(pairwise(kinds))
    cuts = zip(pairwise(kinds), found[1:], strict=True)
    return [piece.nests.start for (a, b), piece in cuts if not counts[a] == counts[b] == pairs[a, b]]
