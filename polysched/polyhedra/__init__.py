"""islpy made safe to use: its lock and budget, parsing, stable text, and errors of our own."""
