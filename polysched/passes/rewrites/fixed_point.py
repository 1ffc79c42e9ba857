"""Take sums of floats through an index in integers."""

from typing import get_args

from polysched.analysis.scatters.fixed_point import Rows, fixed_point_sums
from polysched.analysis.scatters.writes import indexed_arrays
from polysched.errors import ArgumentError
from polysched.model.rewrite import Expanded
from polysched.model.state import State
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.expansions import expanded
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    if indexed_arrays(at.state, at.loop):
        yield at.offer(at.name, rows=at.pick(*get_args(Rows)), common=at.pick(False, False, True))


@declare(
    _offers, makes={"clear": "y.0", "vote": "k#2", "survey": "k#2", "measure": "k#3", "add": "k#4", "finish": "y.0#2"}
)
def fixed_point(state: State, loop: str, *, rows: Rows = "all", keep: bool = True, common: bool = False) -> Outcome:
    """Add the terms that `loop` sums through an index as integers, scaled to the largest term of each element.

        for k                           y_peak[...] = 0; y_sum[...] = 0
          y[i[k]] += x[k]     ->        for k#2: y_peak[i[k]] = max(y_peak[i[k]], the exponent of x[k])
                                        for k#3: y_sum[i[k]] += x[k], scaled by y_peak[i[k]]
                                        y[...] += y_sum[...], scaled back

    `atomic` then accepts these loops, and their order does not show. With `rows="written"`, only the rows that get a
    term are cleared and read. With "by_term", they also take no more room than the terms. Terms that are looked up are
    stored between the passes, if it may `keep` them. With `common`, a survey first finds the largest term of all, and
    those near it are added exactly at its scale, in one pass. Legal if the loop only writes through indices, and reads
    of those arrays only the element that it writes. The sums then round differently.
    """
    if rows not in get_args(Rows):
        raise ArgumentError(f"rows must be one of {', '.join(get_args(Rows))}, not {rows!r}", argument="rows")
    options = rows, arguments.flag(keep, "keep"), arguments.flag(common, "common")
    return expanded(fixed_point_sums(state, state.loop(loop), *options), Expanded("fixed_point", loop, options))
