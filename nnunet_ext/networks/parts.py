"""What several networks share."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

# The share of voxels that a tissue is first assumed to fill.
TISSUE_PRIOR = 0.01


def padded(image: Tensor, stride: int) -> Tensor:
    """Add zeros at the far end of each axis until `stride` divides it."""
    sides = [side + -side % stride for side in image.shape[2:]]
    if max(sides) == stride:
        sides[-1] *= 2  # a norm needs more than one voxel at the coarsest level
    missing = [wanted - side for wanted, side in zip(sides, image.shape[2:], strict=True)]
    return (
        functional.pad(image, [n for extra in missing[::-1] for n in (0, extra)]) if any(missing) else image
    )


def cropped(logits: Tensor, like: Tensor, scale: int = 1) -> Tensor:
    """Undo `padded`, for an output that is `scale` times coarser than the image."""
    depth, height, width = (-(-side // scale) for side in like.shape[2:])
    return logits[..., :depth, :height, :width]


def call_with_checkpointing(function: Callable[[Tensor], Tensor], input: Tensor, *, enabled: bool) -> Tensor:
    """Return `function(input)`, which is recomputed in the backward pass if `enabled`.

    `function` must be deterministic: the random state is not saved, since a CUDA graph could not restore it.
    """
    if not (enabled and torch.is_grad_enabled()):
        return function(input)
    result: Tensor = checkpoint(function, input, use_reentrant=False, preserve_rng_state=False)
    return result


class SigmoidHead(nn.Module):
    """One sigmoid logit for each output.

    With `background`, a constant zero precedes them. Their argmax is then the most probable output above
    0.5, or else the background, so code that expects softmax logits decodes them rightly.
    """

    def __init__(self, inputs: int, outputs: int, *, background: bool) -> None:
        super().__init__()
        self.background = background
        # nnU-Net's -pretrained_weights leaves out keys with ".seg_layers.", so other labels can be learnt.
        self.seg_layers = nn.Conv3d(inputs, outputs, 1)
        # From sigmoids of one half, a Dice loss has almost no gradient for a small tissue.
        nn.init.constant_(self.seg_layers.get_parameter("bias"), math.log(TISSUE_PRIOR / (1 - TISSUE_PRIOR)))

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.seg_layers(features)
        return torch.cat([torch.zeros_like(logits[:, :1]), logits], dim=1) if self.background else logits
