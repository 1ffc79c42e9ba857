"""`jit`: a function that compiles itself for its arguments."""
