"""What a function reads beyond its arguments, and code that Python runs natively. Start at `guards`.

Each such read becomes a guard, which `jit` checks before it uses the trace again. Code that is not interpreted runs in
the `sandbox`, on `proxies` that the `boundary` hands out, so that its reads become guards too.
"""
