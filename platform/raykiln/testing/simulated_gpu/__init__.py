"""A second device, written in Python, on which a misplaced tensor fails as it does on a GPU.

It computes with the CPU's kernels and draws the CPU's random numbers, so its results can be held to the CPU's. It has
no streams, no pinned memory, no compiler and no NCCL, and so says nothing of those.
"""
