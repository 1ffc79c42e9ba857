"""A function's syntax tree, and the rewrites of it that come before tracing."""
