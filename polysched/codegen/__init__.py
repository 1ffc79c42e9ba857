"""The walk through isl's AST into a small kernel IR, and its printer."""
