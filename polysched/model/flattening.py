"""Carry dependences over a flattening, where computing them again would be inexact, or would take isl hours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import islpy as isl

from polysched.model.index import Index
from polysched.model.tree import Loop, Values
from polysched.polyhedra.sets import IN, OUT, agreeing, differing, union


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

    def translated(self, source: str, sink: str, pairs: isl.Map) -> isl.Map:
        """A dependence between new instances that holds every old pair, and keeps the order of their counts."""

        def image(part: isl.Map) -> isl.Map:
            part = part.apply_domain(self.images[source]) if source in self.images else part
            return part.apply_range(self.images[sink]) if sink in self.images else part

        if source not in self.images or sink not in self.images:
            return image(pairs)
        around = [(dim[source], dim[sink]) for loop in self.outer for dim in loop.dims]
        own = [(dim[source], dim[sink]) for dim in self.loop.dims]
        inside = agreeing(pairs, around)
        counts = IN, self.images[source].dim(OUT) - 1, OUT, self.images[sink].dim(OUT) - 1
        parts = [image(part) for part in differing(pairs, around)]
        for n, part in enumerate(map(image, differing(inside, own))):
            parts.append(part.order_gt(*counts) if n % 2 else part.order_lt(*counts))
        return union([*parts, image(agreeing(inside, own)).equate(*counts)])
