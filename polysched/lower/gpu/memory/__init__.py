"""Arrays in shared memory and registers, and the copies that fill them."""
