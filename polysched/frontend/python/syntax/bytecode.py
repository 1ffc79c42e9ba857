"""What a function's instructions show of it, where there is no source to read."""

import dis
from functools import lru_cache
from itertools import pairwise
from types import CodeType

from polysched.frontend.worklist import reachable


def nested_codes(code: CodeType) -> list[CodeType]:
    """`code`, and that of the functions and comprehensions inside it."""
    return reachable([code], lambda outer: [inner for inner in outer.co_consts if isinstance(inner, CodeType)])


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for each in nested_codes(code) for step in dis.get_instructions(each)]


@lru_cache(1024)
def global_names(code: CodeType) -> tuple[str, ...]:
    loads = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    return tuple(dict.fromkeys(step.argval for step in _instructions(code) if step.opname in loads))


@lru_cache(1024)
def unseen_construct(code: CodeType, on_traced_values: bool) -> str | None:
    """Something in the code that would go wrong without a proxy or a traced value noticing."""
    for step, following in pairwise(_instructions(code)):
        attribute = step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
        if step.opname == "MATCH_CLASS":
            return "`match` on a class"
        if attribute == "tofile" or (attribute == "__class__" and on_traced_values):
            return f"the attribute .{attribute}"
        # A handler would take the interpreter's refusals for the function's own errors.
        if on_traced_values and step.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START":
            return "`try`"
    return None
