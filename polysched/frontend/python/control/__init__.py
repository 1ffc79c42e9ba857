"""The interpreter that traces a function: expressions, calls, conditions and loops."""
