"""Python functions and isl objects become statements, arrays and a tree in source order."""
