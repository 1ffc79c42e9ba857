"""Being a good guest in the user's process: loading only what a call needs, and surviving a fork."""
