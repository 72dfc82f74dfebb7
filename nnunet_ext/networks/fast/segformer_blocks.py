"""SegFormer3D's decoder, without its wide stack of levels."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from nnunet_ext.networks.fast.convolution import linear
from nnunet_ext.networks.fast.form import Draw, Form
from nnunet_ext.networks.segformer3d import LEVELS, Fusion


class EarlyFusion(Form, Fusion):
    """Mixing channels and resizing commute, so each level is mixed while it is still small."""

    def probe_arguments(self: Any, draw: Draw) -> list[Any]:
        return [[draw(1, self[0].out_channels, side, 2, 3) for side in range(len(LEVELS), 0, -1)]]

    def forward(self: Any, levels: list[Tensor]) -> Tensor:
        mix, norm, activation = self
        shares = zip(levels, mix.weight.chunk(len(levels), dim=1)[::-1], strict=True)
        total, *coarser = (linear(level.movedim(1, -1), part, None).movedim(-1, 1) for level, part in shares)
        for level in coarser:
            total = functional.interpolate(level, total.shape[2:], mode="trilinear").add_(total)
        fused: Tensor = activation(norm(total))
        return fused


FORMS = (EarlyFusion,)
