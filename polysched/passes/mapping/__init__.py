"""Steps that put loops and arrays onto the hardware."""
