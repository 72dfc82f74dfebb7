"""The most memory that the tensors of one uncompiled float16 training step take at once.

It is counted and not measured: the step runs on tensors that have a size but no values, through the layers
that a GPU would use. So it needs no GPU, and leaves out CUDA's own memory, cuDNN's workspace and the cases.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from passes import CHANNELS, NETWORKS, OUTPUTS
from table import Row, print_table
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.nn import functional

from nnunet_ext.networks.fast import accelerate
from nnunet_ext.networks.mednext import MedNeXt
from nnunet_ext.networks.swin_unetr import SwinUNETR
from nnunet_ext.settings import Settings
from nnunet_ext.trainers.losses import SegmentationLoss

BATCH, PATCH = 2, (128, 128, 128)
CHECKPOINTABLE = {
    "MedNeXt-S": partial(MedNeXt, size="S"),
    "MedNeXt-M": MedNeXt,
    "MedNeXt-L": partial(MedNeXt, size="L"),
    "SwinUNETR": SwinUNETR,
}


def _fused_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, None, True)[0]


def _as_on_a_gpu() -> ExitStack:
    """Torch has no backward pass for fake CUDA tensors, so the CPU's are sent along a GPU's paths."""
    fast, interpolate = "nnunet_ext.networks.fast", functional.interpolate
    kernels = "bottleneck", "depthwise", "instance_norm", "layer_norm", "window_attention"
    replacements = {
        f"{fast}.devices._INTERPRETED": True,
        f"{fast}.memory.LARGE": math.inf,
        **{f"nnunet_ext.kernels.{name}.launch_kernel": lambda *_, **__: None for name in kernels},
        "torch.nn.functional.scaled_dot_product_attention": _fused_attention,
        # CUDA's autocast runs this in float32.
        "torch.nn.functional.interpolate": lambda x, *rest, **named: interpolate(x.float(), *rest, **named),
    }
    stack = ExitStack()
    for name, replacement in replacements.items():
        stack.enter_context(patch(name, replacement))
    return stack


def peak_gib(network: nn.Module) -> float:
    accelerate(network, CHANNELS, PATCH)
    labels = LabelManager({"background": 0} | {str(n): n for n in range(1, OUTPUTS)}, None)
    loss, tracker = SegmentationLoss(Settings(), labels, batch_dice=False, distributed=False), MemTracker()
    with _as_on_a_gpu(), FakeTensorMode(allow_non_fake_inputs=True), tracker:
        with torch.autocast("cpu", torch.float16):
            logits = network(torch.empty(BATCH, CHANNELS, *PATCH))
        loss(logits, torch.empty(BATCH, 1, *PATCH, dtype=torch.int16)).backward()
    # The tracker has seen the weights and their gradients. AdamW keeps two more of each.
    optimiser = 2 * sum(parameter.nbytes for parameter in network.parameters())
    return (tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"] + optimiser) / 2**30


def measure() -> Iterator[Row]:
    what = f"a step on {BATCH} patches of {PATCH[0]}³"
    for name in ("U-Net", "Multi-encoder", "SegFormer3D"):
        yield Row(f"{name}, {what}", peak_gib(NETWORKS[name]()), unit="GiB")
    for name, build in CHECKPOINTABLE.items():
        for option, checkpointing in (("", True), (" with `--no-checkpointing`", False)):
            network = build(CHANNELS, OUTPUTS, checkpointing=checkpointing)
            yield Row(f"{name}{option}, {what}", peak_gib(network), unit="GiB")


if __name__ == "__main__":
    print_table(measure())
