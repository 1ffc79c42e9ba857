"""The way from a schedule to an executable, and the small programs of our own that the runtime runs."""
