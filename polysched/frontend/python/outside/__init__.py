"""What a function reaches beyond its arguments, and code that Python runs by itself."""
