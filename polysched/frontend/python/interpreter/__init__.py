"""The interpreter that traces a function. Start at `execute`.

It is one object, whose class is built in layers. From the bottom:

    call_dispatch      calls, attributes and subscripts
    assignments        variables, and the targets of assignments
    comprehensions     displays, comprehensions, and the arguments of calls
    evaluate           the other expressions, and conditions
    loop_statements    `for` and `while`
    execute            the other statements
    survey             goes on after a refusal

`instances` makes objects for it, `numba_calls` calls what Numba has decorated, and `locations` gives errors their line.
"""
