"""Steps that make new statements or arrays."""
