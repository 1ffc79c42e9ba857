"""Python's operators, built-in functions and `math` on tracers. Start at `operator_dispatch`."""
