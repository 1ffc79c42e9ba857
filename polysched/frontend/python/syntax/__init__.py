"""A function's syntax tree, its liveness, and the rewrites that come before tracing. Start at `function_info`."""
