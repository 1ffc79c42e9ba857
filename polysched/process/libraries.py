"""The libraries that take long to import and that most short programs never need. Each loads on first use."""

from polysched.process.imports import lazy_imports

with lazy_imports():
    import networkx as nx

__all__ = ["nx"]
