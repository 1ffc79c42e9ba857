"""Tensor cores: matching a tile against a matrix instruction, and lowering it."""
