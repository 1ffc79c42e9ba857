"""The parts of `split_recurrence`."""
