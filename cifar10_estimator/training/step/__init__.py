"""The training step, which is the same on CPUs, on GPUs, in eager mode, in clusters and on Ray."""
