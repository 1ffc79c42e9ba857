"""The estimate of a schedule's time, and what `auto` asks of the same model. Nothing here takes a step.

launches.py, sampling.py     how often each kernel is launched, and how often each part of its IR runs
operations.py, traffic.py    what one run of a part computes, and what it moves
gpu_kernels.py, host_nests.py    those counts, added up for a kernel or a nest
gpu_time.py, host_time.py    counts into seconds, by the figures of the device
floor.py, estimate.py        the least time of the program, and the sum over its kernels
shapes/                      the same counts for what a strategy considers, from its extents
choice.py                    how those times decide
"""
