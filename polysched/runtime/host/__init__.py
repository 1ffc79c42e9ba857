"""Running a plan natively on the host, with what the simulator shares of that: the C++ compiler, and a call."""
