"""Decisions only: strategies look at access relations and take public steps."""
