"""Decisions only: which public steps give a program a fast schedule."""
