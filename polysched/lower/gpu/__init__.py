"""From a tree with bindings and marks to what each thread of each kernel does. Start reading at `lower.py`."""
