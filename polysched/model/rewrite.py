"""What a rewriting step says about the statements that it made. The verifier proves it: see `passes/proof/`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from polysched.model.dtypes import DType
from polysched.model.expressions import Element, Expression
from polysched.model.index import TRUE, Index


@dataclass(frozen=True)
class Origin:
    """Where `condition` holds, a new instance computes what the old `statement` did at `point`.

    `point` has a value for each of the old iterators. It and `condition` are in terms of the new ones.
    """

    statement: str
    point: tuple[Index, ...]
    condition: Index = TRUE


@dataclass(frozen=True)
class Untouched:
    """Where `condition` holds, a new instance hands on an `element` that no old statement has written yet."""

    element: Element
    condition: Index


@dataclass(frozen=True)
class Associative:
    """Assumes that the terms of a fold by the ufunc `operator` may be grouped and ordered in any way.

    `statements` names those that fold, in the old state or in the new one.
    """

    operator: str
    statements: Collection[str]


@dataclass(frozen=True)
class Wider:
    """Assumes that a value of `dtype` may be kept in the new `arrays`, with at least its precision and range."""

    dtype: DType
    arrays: Collection[str]


@dataclass(frozen=True)
class AnySizes:
    """Assumes that the step only copies subscripts, and so is right for all sizes if it is right for some.

    isl cannot tell which element `y[i*N + j]` is. Where such a write was rewritten, the proof fixes `N`, at
    `least` or a little more. That must be enough for each loop that the step makes to have several iterations.
    """

    least: int = 3


@dataclass(frozen=True)
class TwoReductions:
    """Assumes that the search in `loop` equals the reductions that `analysis/searches.py` spells out.

    `temporaries` has an element for each of their purposes, in terms of the old loops.
    """

    loop: str
    temporaries: Mapping[str, Element]


@dataclass(frozen=True)
class Seams:
    """Assumes that the recurrence in `loop` equals the checked chunks that `analysis/recurrences/seams.py` spells out.

    Tiles have so many `chunks` of `size` iterations. `by_tile` and `by_chunk` predict each variable, and nothing is
    assumed of them. `temporaries` names an array for each purpose, and `kept` one for each overwritten element.
    """

    loop: str
    size: int
    chunks: int
    by_tile: Mapping[Expression, Expression]
    by_chunk: Mapping[Expression, Expression]
    temporaries: Mapping[str, str]
    kept: Sequence[str]


@dataclass(frozen=True)
class Expanded:
    """Assumes that `loop` equals the passes that an `Expansion` of `analysis/` has for the `step`."""

    step: str
    loop: str
    options: tuple[object, ...]


Algebra = Associative | Wider | AnySizes | TwoReductions | Seams | Expanded


@dataclass(frozen=True)
class Copies:
    """Each key of `loops` names neighbouring new loops, which stand for so many copies of their nests.

    The arrays of each of the `families` are now the layers of one, which has the name of the first.
    """

    loops: Mapping[tuple[str, ...], int]
    families: Collection[tuple[str, ...]]


@dataclass(frozen=True)
class Rewrite:
    """A statement that keeps its name stands for its old self, unless `origins` says otherwise. Instances with no
    origin must only copy values. `recomputed` names the old statements whose values new ones compute again in place.

    `refusal` and the name of an array make the error's first line, if that array's values are not the old ones.
    A step that only rolls up `copies` says nothing else. One that rewrites each iteration of a loop by itself names
    that loop in `within`, which makes the proof quicker.
    """

    origins: Mapping[str, Sequence[Origin | Untouched]] = field(default_factory=dict)
    recomputed: Collection[str] = ()
    assumes: Sequence[Algebra] = ()
    refusal: str = "changes the value that is read from"
    copies: Copies | None = None
    within: str = ""
