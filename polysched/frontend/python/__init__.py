"""The Python language. Start at `interpreter/`, which runs a function's syntax tree on tracers.

It uses `control/` for branches and loops, `numbers/` for operators and built-in functions, `outside/` for all that is
not an argument, and `syntax/` for the tree itself.
"""
