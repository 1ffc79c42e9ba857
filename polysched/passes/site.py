"""A loop and its surroundings, from which each step makes up its candidates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import TypeVar

from polysched.model.state import State
from polysched.model.tree import Loop, chain, parts_of, path_to, statement_names
from polysched.passes.step import Step

Offers = Iterator[Step]
_T = TypeVar("_T")


@dataclass(frozen=True)
class Site:
    """The explorer takes the first of every choice. Random tests give an `rng`, and so get any."""

    step: str
    state: State
    loop: Loop
    rng: Random | None = None

    def offer(self, /, *args: object, **options: object) -> Step:
        """A candidate: the `step` that is being asked, with these arguments."""
        return Step(self.step, *args, **options)

    def pick(self, *choices: _T) -> _T:
        return self.rng.choice(choices) if self.rng else choices[0]

    def factor(self, usual: int) -> int:
        """Random factors are small, so that small sizes have whole tiles and partial ones."""
        return self.pick(usual, 1, 2, 2, 3, 4, 4, 4, 5, 8)

    @property
    def name(self) -> str:
        return self.loop.name

    @property
    def around(self) -> list[str]:
        """The loops around this one, outermost first."""
        return [node.name for node, _ in path_to(self.state.tree, self.loop) if isinstance(node, Loop)]

    @property
    def nest(self) -> list[str]:
        """This loop and those that are perfectly nested in it."""
        return [loop.name for loop in chain(self.loop)]

    @property
    def inside(self) -> list[str]:
        """This loop and all that it holds."""
        return list(self.loop.contents.loops)

    @property
    def siblings(self) -> Sequence[Loop]:
        """The loops of the sequence in which this one stands, itself included."""
        path = path_to(self.state.tree, self.loop)
        beside = parts_of(path[-1][0]) if path else ()
        return [node for node in beside if isinstance(node, Loop)] if self.loop in beside else [self.loop]

    @property
    def statements(self) -> list[str]:
        return list(statement_names(self.loop))

    @property
    def arrays(self) -> list[str]:
        """The arrays that the loop reads or writes."""
        accesses = (access for name in self.statements for access in self.state.statements[name].accesses)
        return list(dict.fromkeys(access.array for access in accesses))

    @property
    def produced(self) -> list[str]:
        """Those of `arrays` that some statement of the program writes."""
        return [name for name in self.arrays if name in self.state.written]


def each_produced_array(at: Site) -> Offers:
    """The candidates of a step that takes an array that the program writes, and then a loop that uses it."""
    for array in at.produced:
        yield at.offer(array, at.name)
