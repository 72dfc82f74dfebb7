"""The loss, over the targets that nnU-Net's loaders give."""

from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.settings import Settings

FOCAL_GAMMA = 2


def without_ignored(
    target: Tensor, ignore_label: int | None, *, has_regions: bool
) -> tuple[Tensor, Tensor | None]:
    """The target without its ignore label, and which voxels count if not all do."""
    if ignore_label is None:
        return target, None
    if has_regions:
        return target[:, :-1], ~target[:, -1:].bool()
    counted = target != ignore_label
    return target * counted, counted


class SegmentationLoss(nn.Module):
    """The negative mean soft Dice, as nnU-Net logs it, and any voxel-wise term that the settings add."""

    def __init__(
        self, settings: Settings, labels: LabelManager, *, batch_dice: bool, distributed: bool
    ) -> None:
        super().__init__()
        self.terms, self.tumour_weight = settings.loss, settings.tumour_weight
        self.sigmoid = settings.activation == "sigmoid"
        self.has_regions: bool = labels.has_regions
        self.ignore_label: int | None = labels.ignore_label
        # Under Dice alone, a patch without tumour would give its false positives no gradient by itself.
        self.negative_dice = MemoryEfficientSoftDiceLoss(
            batch_dice=batch_dice or self.terms == "dice",
            do_bg=self.has_regions,
            smooth=1e-5,
            ddp=distributed,
        )

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        logits = logits.float()
        target, counted = without_ignored(target, self.ignore_label, has_regions=self.has_regions)
        loss: Tensor = self.negative_dice(
            logits.sigmoid() if self.sigmoid else logits.softmax(1), target, counted
        )
        return loss if self.terms == "dice" else loss + self._voxel_wise(logits, target, counted)

    def _voxel_wise(self, logits: Tensor, target: Tensor, counted: Tensor | None) -> Tensor:
        if self.has_regions:
            surprise = functional.binary_cross_entropy_with_logits(logits, target.float(), reduction="none")
        else:
            surprise = functional.cross_entropy(logits, target[:, 0].long(), reduction="none")[:, None]
        if self.terms == "dice and focal":
            surprise = surprise * (1 - (-surprise).exp()) ** FOCAL_GAMMA
        weights = 1 + (self.tumour_weight - 1) * (target > 0).float()
        if counted is not None:
            weights = weights * counted
        mean = (weights * surprise).sum() / weights.sum().clamp_min(1e-8)
        # With an ignore label, nnU-Net adds the regions' terms up where it would else average them.
        return mean if counted is None else mean * surprise.shape[1]
