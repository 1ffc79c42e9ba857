"""The verifier's proof of a rewriting step. `prove.py` has the idea."""
