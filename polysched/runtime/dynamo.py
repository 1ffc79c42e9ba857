"""Calls from a function that `torch.compile` is tracing, which would otherwise go on to trace polysched itself."""

import sys
from collections.abc import Callable
from typing import Any


def is_tracing() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and "torch._dynamo" in sys.modules and torch.compiler.is_dynamo_compiling()


def untraced(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Ends the graph, and makes the call as plain Python."""
    return sys.modules["torch"].compiler.disable(function)(*args, **kwargs)
