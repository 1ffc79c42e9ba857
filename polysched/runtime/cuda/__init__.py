"""Running a plan on a GPU. Start reading at `calls.py`."""
