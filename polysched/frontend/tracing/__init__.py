"""What a trace is made of. Start at `tracers` and `recorder`.

- The trace: `recorder` has its operations, and `facts` what is known or required of the sizes.
- Values: `tracers` and `iteration_spaces`; `queries` tells them apart, and `handlers` has what can be done to them.
- NumPy's rules: `dtype_rules`, `shape_rules`, `memory_order`, and `conversions` from a value to an expression.
- Python's numbers: `unions` for a type that depends on the path, and `python_ints` for ints of up to 128 bits.
- Value ranges: `intervals` of an expression in numbers, and `int_bounds` of a Python int in terms of the sizes.
"""
