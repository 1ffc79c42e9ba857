"""Folds over one axis that read one another's results, and the repairs that let them share one pass."""
