"""NumPy's library: a handler for each function, which records its operations. Start at `ufuncs`.

Most modules are one family of functions, and load when `tracing.handlers` first misses one. What they share is in
`writes`, `result_orders` and `union_splitting`.
"""
