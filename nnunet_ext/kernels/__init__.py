"""Triton kernels on contiguous channels-last tensors. `networks.fast` imports them only for a GPU.

Channel counts are compile-time constants and spatial sizes are not, so the probe's small input compiles the
same code that a patch runs. Sums are in float32. No kernel uses atomics, so results are deterministic.
"""
