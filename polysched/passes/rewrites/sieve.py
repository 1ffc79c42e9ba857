"""Make the writes through an index one part of the array at a time."""

from polysched.analysis.scatters.sieves import sieved
from polysched.analysis.scatters.writes import indexed_arrays
from polysched.model.rewrite import Expanded
from polysched.model.state import State
from polysched.model.tree import chain
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.expansions import expanded
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    if indexed_arrays(at.state, at.loop):
        yield at.offer(at.name, at.factor(1024))


@declare(_offers, makes={"parts": "y.part", "inner": "k#2"})
def sieve(state: State, loop: str, length: int) -> Outcome:
    """Run `loop` once for each part of the arrays that it writes through an index, with the writes to that part.

        for k                           for y.part
          y[i[k]] += x[k]     ->          for k#2: y[i[k]] += x[k], if i[k] // length == y.part

    A part has `length` of the longest axis along which data chooses. On the inner loop, `elect` and `fixed_point` make
    tables for one part, which all parts use in turn. Results keep their bits. Legal if the loop only writes through
    indices, and reads of those arrays only the element that it writes.
    """
    length = arguments.whole(length, "length", 1)
    outcome = expanded(sieved(state, state.loop(loop), length), Expanded("sieve", loop, (length,)))
    (parts,) = outcome.made["parts"]
    return Outcome(outcome.state, {"parts": [parts], "inner": [chain(outcome.state.loop(parts))[1].name]})
