"""Strategies for the host: vector loops, register and cache tiles, fusion, and threads."""
