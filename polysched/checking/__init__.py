"""Running a schedule on copies of its arguments, and comparing what it leaves. `testing` and `tuning` share it."""
