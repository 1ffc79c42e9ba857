"""The steps that `auto` has taken so far and why, and what it has given up."""

from dataclasses import dataclass, field

from polysched.errors import BudgetExceeded, DeviceLimit, IllegalSchedule
from polysched.model.state import State
from polysched.passes.apply import apply
from polysched.passes.step import Step


@dataclass
class Plan:
    state: State
    steps: list[Step] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def take(self, name: str, /, *args: object, why: str, **options: object) -> None:
        step = Step(name, *args, **options)
        self.state = apply(self.state, step)
        self.steps.append(step)
        self.reasons.append(why)

    def attempt(self, name: str, /, *args: object, why: str, **options: object) -> str | None:
        """Take the step if it is accepted. Else return the refusal's first line."""
        try:
            self.take(name, *args, why=why, **options)
        except (IllegalSchedule, DeviceLimit, BudgetExceeded) as error:
            return str(error).splitlines()[0]
        return None
