"""Expressions, statements and loops as C, for both targets."""
