"""How large a program may be. isl's work grows so fast past these that a refusal serves better than a wait."""

from polysched.errors import Unsupported

LIMITS = {"statements": 2000, "axes in an array": 16, "nested loops": 16}


class OverLimit(Unsupported):
    """Unlike other refusals, it is no reason to try the code another way."""


def check_limit(what: str, count: int, file: str | None = None, line: int | None = None) -> None:
    if count > LIMITS[what]:
        hint = f"The limit is {LIMITS[what]}."
        raise OverLimit(f"a program with {count} {what}", file=file, line=line, hint=hint)
