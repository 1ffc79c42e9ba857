"""Decide beforehand which write through an index gets each element."""

from polysched.analysis.scatters.elections import elections
from polysched.analysis.scatters.writes import indexed_arrays
from polysched.errors import ArgumentError
from polysched.model.rewrite import Expanded
from polysched.model.state import State
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.expansions import expanded
from polysched.passes.site import Offers, Site

# Each round and each part is a nest of its own.
MOST_NESTS = 64


def _offers(at: Site) -> Offers:
    if indexed_arrays(at.state, at.loop):
        yield at.offer(at.name, rounds=at.pick(1, 2), gather=at.pick(False, True), parts=at.pick(1, 1, 2))


@declare(_offers, makes={"clear": "y.0", "vote": "k#2", "write": "k#3", "rest": "k#4"})
def elect(state: State, loop: str, *, rounds: int = 1, gather: bool = False, parts: int = 1) -> Outcome:
    """Find the last of the stores of `loop` to each element, or the first `rounds` of its updates, and make those.

        for k                           y_writer[...] = -1
          y[i[k]] = x[k]      ->        for k#2: y_writer[i[k]] = max(y_writer[i[k]], k)
                                        for k#3: y[i[k]] = x[k], if y_writer[i[k]] == k

    `atomic` then accepts each of these loops. With `gather`, the writes go over the elements instead, as in
    `y[n] = x[y_writer[n]]`. With `parts`, the table is filled in so many passes, each of which keeps to one part of it
    that may stay in the cache. Updates that no round reaches stay in a last loop. Results keep their bits. Legal if the
    loop only writes through indices, and reads of those arrays only the element that it writes.
    """
    options = arguments.whole(rounds, "rounds", 1), arguments.flag(gather, "gather"), arguments.whole(parts, "parts", 1)
    if rounds * parts > MOST_NESTS:
        raise ArgumentError(f"rounds times parts must be at most {MOST_NESTS}, not {rounds * parts}")
    return expanded(elections(state, state.loop(loop), *options), Expanded("elect", loop, options))
