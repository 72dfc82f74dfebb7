"""Swin UNETR (Hatamizadeh et al., 2022): MONAI's, for any input size."""

from monai.networks.nets.swin_unetr import SwinUNETR as MonaiSwinUNETR
from torch import Tensor, nn

from nnunet_ext.networks.parts import cropped, padded


class SwinUNETR(MonaiSwinUNETR):
    """A `width` of 1 is feature size 48. MONAI takes only multiples of 12."""

    def __init__(self, inputs: int, outputs: int, *, width: float = 1.0, checkpointing: bool = False) -> None:
        super().__init__(
            inputs, outputs, feature_size=12 * max(round(4 * width), 1), use_checkpoint=checkpointing
        )
        # Under this name, nnU-Net's -pretrained_weights leaves the head out.
        self.out = nn.Sequential()  # type: ignore[assignment]
        self.head = nn.ModuleDict({"seg_layers": nn.Conv3d(self.swinViT.embed_dim, outputs, 1)})

    def _check_input_size(self, spatial_shape: object) -> None:
        """Padding sees to the size, and MONAI's check would split the compiled graph."""

    def forward(self, x_in: Tensor) -> Tensor:
        return cropped(self.head["seg_layers"](super().forward(padded(x_in, 32))), x_in)
