"""How large a program may be. isl's work grows so fast past these that a refusal serves better than a wait."""

from polysched.errors import Unsupported

LIMITS = {"statements": 2000, "statements in all": 10_000, "axes in an array": 16, "nested loops": 16}
# The most items that Python goes through while tracing.
MAX_UNROLLED = 1024
# A loop that cannot be traced as one is unrolled if it has no more iterations than this.
MAX_ITERATIONS = 256


class OverLimit(Unsupported):
    """A program is too large. Unlike other refusals, this is no reason to trace the code another way."""


def check_limit(what: str, count: int, file: str | None = None, line: int | None = None) -> None:
    if count > LIMITS[what]:
        hint = f"The limit is {LIMITS[what]}."
        raise OverLimit(f"a program with {count} {what}", file=file, line=line, hint=hint)


def unrolled(count: int) -> range:
    """The positions of items that Python is to go through while tracing."""
    if count > MAX_UNROLLED:
        raise Unsupported(f"unrolling more than {MAX_UNROLLED} items", hint="Use a for loop over a range.")
    return range(count)
