"""Reductions and scans that threads share."""
