"""Strategies for the GPU."""
