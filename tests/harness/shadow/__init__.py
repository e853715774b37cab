"""A stand-in for a GPU: CPU tensors that say they are on `cuda`, so that the CUDA branches of real engines run.

It finds mixed devices and counts the host's waits. It cannot see a race between streams, or a real kernel's limits.
"""
