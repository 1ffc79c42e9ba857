"""Random affine loop programs, as Python source. They compute in integers, so results compare exactly."""

import hashlib
import linecache
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any

import numpy as np

from polysched.model.dtypes import NAMES
from polysched.program import Program, trace

# The axes of each argument. `p` and `q` hold positions along the axes m and n.
WRITTEN = {"A": "mn", "B": "mn", "C": "nn", "x": "m", "y": "n", "z": "n"}
READ_ONLY = {"R": "mn", "T": "nm", "w": "n"}
POSITIONS = {"p": "m", "q": "n"}
TEMPORARIES = {"U": "mn", "v": "n"}
AXES = WRITTEN | READ_ONLY | POSITIONS | TEMPORARIES
MOST_LINES = 13

Lines = list[str]


def function_of(source: str) -> Callable[..., Any]:
    """The function `f` that `source` defines, with lines that `inspect` can find."""
    path = f"<random program {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    names: dict[str, Any] = {"np": np}
    exec(compile(source, path, "exec"), names)
    function: Callable[..., Any] = names["f"]
    return function


@dataclass(frozen=True, repr=False)
class RandomProgram:
    """The `source` of a function, the `function` itself, and the `program` that it is at these `specifications`."""

    source: str
    specifications: tuple[str, ...]

    @cached_property
    def function(self) -> Callable[..., Any]:
        return function_of(self.source)

    @cached_property
    def program(self) -> Program:
        return trace(self.function, *self.specifications)

    def __repr__(self) -> str:
        return f"{self.source}ps.trace(f, {', '.join(map(repr, self.specifications))})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis would print a dataclass field by field, with the source on one line."""
        printer.text(f"\n{self!r}")


def random_program(rng: Random) -> RandomProgram:
    """Up to three nests over arrays of m by n, with strides, triangles, conditions, temporaries and gathers."""
    wide, narrow = list(rng.choice(["ii", "ii", "ih", "ib", "ll", "li", "hh", "hb", "bb", "BB", "IH"]))
    while len(body := _ProgramGenerator(rng, np.dtype(wide).name).program()) > MOST_LINES:
        continue
    words = {"A", *re.findall(r"\w+", " ".join(body))}
    kinds = dict.fromkeys(WRITTEN, wide) | dict.fromkeys(READ_ONLY, narrow) | dict.fromkeys(POSITIONS, "i")
    extents = {"m": "M", "n": "N"}
    if rng.random() < 0.55:
        extents = {"m": str(rng.choice([3, 5, 7, 8, 11])), "n": str(rng.choice([4, 7, 9, 13, 16, 19, 35]))}
    arrays = {
        name: f"{NAMES[np.dtype(kind)]}[{','.join(extents[axis] for axis in AXES[name])}]"
        for name, kind in kinds.items()
        if name in words
    }
    lines = [f"def f({', '.join(arrays)}):", *_indented(["m, n = A.shape", *body])]
    return RandomProgram("".join(f"{line}\n" for line in lines), tuple(arrays.values()))


@dataclass(frozen=True)
class _LoopVariable:
    """The variable stays `before` above the start of its axis, and `after` below the last position."""

    name: str
    axis: str
    before: int
    after: int


class _ProgramGenerator:
    """A `tame` program mostly indexes by its loops' own variables, which leaves many loops parallel."""

    def __init__(self, rng: Random, dtype: str) -> None:
        self.rng, self.dtype, self.tame = rng, dtype, rng.random() < 0.6
        self.arrays = ["A", *rng.sample(sorted(WRITTEN), 3)]

    def program(self) -> Lines:
        rng, lines = self.rng, []
        for name in rng.sample(sorted(TEMPORARIES), rng.choice([0, 0, 1, 1, 2])):
            lines += self.temporary(name)
        for _ in range(rng.choice([1, 1, 2, 2, 3])):
            lines += self.loop([], [], rng.choice([1, 2, 2, 2, 3]))
        if rng.random() < 0.15:
            lines = ["for t in range(3):", *_indented(lines)]
        made = [name for name in TEMPORARIES if name in self.arrays]
        return [*lines, f"return {made[0]}"] if made and rng.random() < 0.2 else lines

    def temporary(self, name: str) -> Lines:
        """A new array, every element of which gets a value."""
        loops = [_LoopVariable(variable, axis, 0, 0) for variable, axis in zip("ij", AXES[name], strict=False)]
        shape = f"({', '.join(AXES[name])},), np.{self.dtype}"
        lines = [f"{name}[{', '.join(loop.name for loop in loops)}] = {self.value(loops, [])}"]
        for loop in reversed(loops):
            lines = [f"for {loop.name} in range({loop.axis}):", *_indented(lines)]
        self.arrays.append(name)
        return [f"{name} = np.zeros({shape})"] if self.rng.random() < 0.2 else [f"{name} = np.empty({shape})", *lines]

    def loop(self, loops: list[_LoopVariable], scalars: list[str], depth: int) -> Lines:
        rng, name = self.rng, "ijk"[len(loops)]
        axis = rng.choice(["mmn", "nnnm" if loops and loops[0].axis == "m" else "mn", "mnn"][len(loops)])
        before, after = rng.choice([(0, 0), (0, 0), (0, 0), (1, 1), (1, 1), (1, 0), (0, 1), (2, 1)])
        start, stop = str(before), f"{axis} - {after}" if after else axis
        if (alike := [loop for loop in loops if loop.axis == axis]) and rng.random() < 0.5:
            outer = rng.choice(alike)
            if rng.random() < 0.5:
                stop, after = rng.choice([(outer.name, outer.after + 1), (f"{outer.name} + 1", outer.after)])
            else:
                start, before = rng.choice([(outer.name, outer.before), (f"{outer.name} + 1", outer.before + 1)])
        step = rng.choice([1] * 9 + [2, 3, -1, -1, -2])
        limits = f"{stop} - 1, {start} - 1, {step}" if step < 0 else f"{start}, {stop}" + f", {step}" * (step > 1)
        loops, scalars = [*loops, _LoopVariable(name, axis, before, after)], list(scalars)
        lines = []
        if depth > 1:
            lines += self.statement(loops, scalars) if rng.random() < 0.3 else []
            for _ in range(rng.choice([1, 1, 1, 1, 2])):
                lines += self.loop(loops, scalars, depth - 1)
        for _ in range(rng.choice([1, 1, 1, 2, 2, 3]) if depth == 1 else rng.random() < 0.2):
            lines += self.statement(loops, scalars)
        if scalars and scalars[-1] == f"s{name}":
            lines.append(f"{self.element(loops, self.arrays, True) or scalars[-1]} += {scalars[-1]}")
        return [f"for {name} in range({limits}):", *_indented(lines)]

    def statement(self, loops: list[_LoopVariable], scalars: list[str]) -> Lines:
        """Adds to `scalars` the one that it defines, if any."""
        rng, value, own = self.rng, self.value(loops, scalars), f"s{loops[-1].name}"
        target = self.element(loops, self.arrays, True)
        if own not in scalars and (target is None or rng.random() < 0.15):
            scalars.append(own)
            return [f"{own} = np.{self.dtype}(1) + {value}"]
        if target is None or (scalars and rng.random() < 0.4):
            target = rng.choice(scalars)
        lines = [f"{target} {'+=' if target in scalars else rng.choice(['=', '=', '+='])} {value}"]
        if rng.random() < 0.75:
            return lines
        lines = [f"if {self.condition(loops)}:", *_indented(lines)]
        if rng.random() < 0.4 and (other := self.element(loops, self.arrays, True)):
            lines += ["else:", f"    {other} = {self.value(loops, scalars)}"]
        return lines

    def condition(self, loops: list[_LoopVariable]) -> str:
        a, b = (self.rng.choice(loops).name for _ in range(2))
        on_data = f"{self.element(loops, self.arrays) or a} % 3 > 0"
        inner = loops[-1]
        ends = [str(inner.before), f"{inner.axis} - {inner.after + 1}", loops[0].name]
        once = [f"{inner.name} == {end}" for end in ends]
        return self.rng.choice(
            [f"{a} > 1", f"{a} % 2 == 0", f"{a} + {b} < n", f"{a} != 2", f"{loops[0].name} <= {b}", on_data, *once]
        )

    def value(self, loops: list[_LoopVariable], scalars: list[str]) -> str:
        rng = self.rng
        sources = [*READ_ONLY, *self.arrays, *(name for name in TEMPORARIES if name in self.arrays)]
        leaves = [self.element(loops, sources) or f"np.{self.dtype}(2)" for _ in range(3)]
        if scalars and rng.random() < 0.5:
            leaves[1] = rng.choice(scalars)
        forms = ["{} + 1", "{} + {}", "{} * 3 - {}", "{} * {} + {}", "{} ^ {}", "np.maximum({}, {}) + 1"]
        # NumPy refuses a Python integer that the other operand's dtype cannot hold.
        forms += [
            f"{{}} + {rng.choice(loops).name}{' % 100' * self.dtype.endswith('int8')}",
            f"({{}} + {{}} if {self.condition(loops)} else {{1}} - {{0}})",
        ]
        return rng.choice(forms).replace("{}", "{0}", 1).replace("{}", "{1}", 1).replace("{}", "{2}").format(*leaves)

    def element(self, loops: list[_LoopVariable], names: list[str], written: bool = False) -> str | None:
        """An element that exists whatever the sizes, or None if the loops reach none of the arrays."""
        rng, reached = self.rng, {loop.axis for loop in loops}
        names = [name for name in names if reached >= set(AXES[name])]
        if written and self.tame and rng.random() < 0.8:
            names = [name for name in names if len(AXES[name]) == min(len(loops), 2)] or names
        if not names:
            return None
        name, subscripts = rng.choice(names), []
        used: set[_LoopVariable] = set()
        for axis in AXES[name]:
            along = [loop for loop in loops if loop.axis == axis]
            used.add(loop := rng.choice([loop for loop in along if loop not in used] or along))
            plain = 0.5 if name in READ_ONLY or not self.tame else 0.8
            subscripts.append(loop.name if rng.random() < plain + 0.15 * written else self.subscript(loop))
        return f"{name}[{', '.join(subscripts)}]"

    def subscript(self, loop: _LoopVariable) -> str:
        at = loop.name
        near = [f"{at} - {n + 1}" for n in range(loop.before)] + [f"{at} + {n + 1}" for n in range(loop.after)]
        far = [f"{loop.axis} - 1 - {at}", f"{at} // 2", "0", f"{'p' if loop.axis == 'm' else 'q'}[{at}]"]
        return self.rng.choice(near if near and self.rng.random() < 0.75 else [*far, at, at])


def _indented(lines: Lines) -> Lines:
    return [f"    {line}" for line in lines]
