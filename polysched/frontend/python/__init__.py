"""The Python language: its syntax, its numbers, its control flow, and what a function reads from outside."""
