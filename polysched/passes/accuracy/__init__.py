"""Rewrites that no one asks for by name: they keep sums accurate and products in range, under any schedule."""
