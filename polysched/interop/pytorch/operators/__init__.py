"""ATen's operators in NumPy, for polysched to trace. Parameters have the order and the defaults of the schemas."""
