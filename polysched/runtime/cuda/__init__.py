"""Running a plan on a GPU. Start reading at `gpu_call.py`."""
