"""Block sizes, and the launch options that all kernels share."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

# The smallest matrix dimension that `tl.dot` accepts.
MIN_DOT_SIZE = 16


class Tuning(NamedTuple):
    """A kernel's block size and launch options."""

    block: tuple[int, ...]
    num_warps: int = 4
    num_stages: int = 2

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.num_warps, "num_stages": self.num_stages}


def ceil_div(length: int, block_size: int) -> int:
    return -(-length // block_size)


def choose_block(channel_count: int, element_count: int) -> tuple[int, int]:
    """Return the voxels and channels of a block of `element_count` elements, with coalesced accesses."""
    block_channels = min(triton.next_power_of_2(channel_count), 64)
    return element_count // block_channels, block_channels


def pad_for_dot(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), MIN_DOT_SIZE)


@functools.cache
def ensure_writable_cache() -> None:
    """Use a temporary directory if Triton's default cache, which it cannot run without, is read-only."""
    cache = Path(os.environ.get("TRITON_HOME") or os.path.expanduser("~"), ".triton")  # noqa: PTH111
    if "TRITON_CACHE_DIR" not in os.environ and not os.access(
        cache if cache.exists() else cache.parent, os.W_OK
    ):
        os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(prefix="nnunet-ext-triton-")
        atexit.register(shutil.rmtree, os.environ["TRITON_CACHE_DIR"], ignore_errors=True)


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
    """Run `kernel` on the device of its first argument."""
    ensure_writable_cache()
    with torch.cuda.device_of(arguments[0]):
        # Explicit, because the default for fused multiply-add changes in Triton 3.10.
        kernel[grid](*arguments, enable_fp_fusion=True, **options)
