"""The printers of the kernel IR, and the `Executable` that holds their text."""
