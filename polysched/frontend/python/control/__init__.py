"""Branches and loops that the program takes at run time. Start at `conditions`, then `loop_tracing`.

Both sides of a branch are traced, and their `variables` merged. A loop's body is traced once, and each loop-carried
variable gets a *phi*: storage that one iteration writes and the next reads (`scalar_phis` and
`phi_analysis` for numbers, `array_phis` and `carried_arrays` for arrays).
`stopping` has the flag of a loop that data ends.
"""
