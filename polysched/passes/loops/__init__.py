"""Steps that change the loops around the statements."""
