"""What torch.compile costs and saves in prediction on a GPU, beside the uncompiled fast layers.

The networks compile side by side into an empty cache, and are then timed one at a time.
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from passes import CHANNELS, NETWORKS, repeat_to_batch, timed
from table import Row, print_table

from nnunet_ext.inference.tiling import repeatably
from nnunet_ext.networks.fast import accelerate

PATCH = (128, 128, 128)


def measure_network(name: str, barrier: Any, lock: Any) -> tuple[float, float, float]:
    """Return the seconds of compiling, and of a compiled and an uncompiled pass."""
    try:
        network = NETWORKS[name]().cuda().half().eval()
        accelerate(network, CHANNELS, PATCH)
        images = repeat_to_batch(torch.randn(1, CHANNELS, *PATCH, device="cuda").half())
        compiled = torch.compile(network.forward, dynamic=False)
        with torch.inference_mode(), repeatably():
            network(images)
            start = time.perf_counter()
            compiled(images)
            compile_seconds = time.perf_counter() - start
        torch.cuda.empty_cache()
    finally:
        barrier.wait()
    with lock, repeatably():
        return compile_seconds, timed(compiled, images)[0], timed(network, images)[0]


def measure() -> Iterator[Row]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(NETWORKS), context) as pool:
        barrier, lock = manager.Barrier(len(NETWORKS)), manager.Lock()
        futures = {name: pool.submit(measure_network, name, barrier, lock) for name in NETWORKS}
        for name, future in futures.items():
            compile_seconds, compiled, uncompiled = future.result()
            what = f"{name}, a pass after {compile_seconds:.0f} s of torch.compile"
            yield Row(what, 1000 * compiled, 1000 * uncompiled, "ms")


if __name__ == "__main__" and torch.cuda.is_available():
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        print_table(measure())
