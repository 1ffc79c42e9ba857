"""Running a plan on the host, natively or on the simulator."""
