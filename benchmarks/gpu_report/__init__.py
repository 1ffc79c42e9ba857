"""`make gpu-report`: check and time every workload on the GPU, beside the peers that are installed."""
