"""Compiles a network for prediction, when the job is long enough to repay the wait."""

import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from nnunet_ext.devices import is_out_of_memory
from nnunet_ext.errors import first_line

logger = logging.getLogger("nnunet_ext")

# The wait divided by what compiling saves on a voxel, estimated for an H100. The other networks' fast forms
# leave it nothing to save, and on a CPU all of them spend their time in oneDNN either way.
BREAK_EVEN_VOXELS = {"SwinUNETR": 15_000 * 128**3, "MultiEncoderSE": 75_000 * 128**3}


def compiled_if_worthwhile(
    network: nn.Module, device: torch.device, voxels: int
) -> Callable[[Tensor], Tensor]:
    """What to call in place of `network`, for a job that will send `voxels` input voxels through it."""
    if device.type != "cuda" or voxels < BREAK_EVEN_VOXELS.get(type(network).__name__, math.inf):
        return network
    compiled: Callable[[Tensor], Tensor] | None = None

    def run(image: Tensor) -> Tensor:
        nonlocal compiled
        try:
            compiled = compiled or torch.compile(network.forward, dynamic=False)
            return compiled(image)
        except Exception as error:
            if compiled is network or is_out_of_memory(error):
                raise
            logger.warning("Compiling failed, so the network runs uncompiled: %s", first_line(error))
            compiled = network
        return run(image)

    return run
