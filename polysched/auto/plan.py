"""The steps that `auto` has taken so far, and what it has given up."""

from dataclasses import dataclass, field

from polysched.errors import BudgetExceeded, DeviceLimit, IllegalSchedule
from polysched.model.state import State
from polysched.passes.apply import apply
from polysched.passes.step import Step


@dataclass
class Plan:
    state: State
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def take(self, name: str, /, *args: object, **options: object) -> None:
        step = Step(name, *args, **options)
        self.state = apply(self.state, step)
        self.steps.append(step)

    def attempt(self, name: str, /, *args: object, **options: object) -> str | None:
        """Take the step if it is accepted. Else return why it is not."""
        try:
            self.take(name, *args, **options)
        except (IllegalSchedule, DeviceLimit, BudgetExceeded) as error:
            return str(error).splitlines()[0]
        return None
