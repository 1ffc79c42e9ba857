"""Each fact about a state, worked out in one place: dependences, value flow, spans, alignment, reuse and folds."""
