"""Programs in: Python functions and isl objects become statements, arrays and a tree in source order.

Start at `trace`. It turns the arguments into tracers (`parameters`), interprets the function on them (`python/`, which
calls `numpy/`), and so records operations on whole arrays (`tracing/`). `inlining` drops the dead operations and
inlines the temporaries, and `assemble` makes statements of the rest. `isl/` takes programs that are already sets and
maps.
"""
