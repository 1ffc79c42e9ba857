"""What a flattening did. Dependences are carried over it: finding them again would be inexact, or take isl hours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import islpy as isl

from polysched.model.index import Index
from polysched.model.tree import Loop, Values


@dataclass(frozen=True, eq=False)
class Flattening:
    """The statements under `loop` have got a last iterator, its count, in place of those of its dimensions.

    `images` holds `{ old instance -> new instance }`. Where the count is not affine, they leave it open.
    `points` holds the way back: each iterator that has gone, in terms of the count.
    `renewed` pairs the old dimensions of each loop around with the same ones over the new instances.
    """

    outer: Sequence[Loop]
    loop: Loop
    images: Mapping[str, isl.Map]
    points: Mapping[str, Mapping[str, Index]]
    renewed: Sequence[tuple[tuple[Values, ...], tuple[Values, ...]]]
