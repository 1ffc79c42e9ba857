"""The interpreter that traces a function. Start at `execute`.

It is one object, whose class is built in layers: `call_dispatch` (calls, attributes and subscripts), `evaluate`
(expressions), `loop_statements` (`for` and `while`) and `execute` (the other statements). `survey` adds a layer that
goes on after a refusal. `instances` makes objects for it, and `numba_calls` calls what Numba has decorated.
"""
