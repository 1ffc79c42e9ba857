"""Statements given in C, which stay opaque. `scanner` finds their names and subscripts."""
