"""How each network is trained: by default, and as in its paper. docs/papers.md tells the differences."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nnunet_ext.settings import Settings


@dataclass(frozen=True)
class Recipe:
    settings: Settings
    patch_size: tuple[int, int, int] | None = None
    batch_size: int | None = None
    """Without these, the plans' own apply."""
    epochs_by_task: Mapping[str, int] = field(default_factory=dict)


_PASSES = Settings(sampling="passes", steps_per_epoch=None, validation_steps=None)

# The multi-encoder paper, which trains its SegFormer3D baseline in the same way.
SIGMOID_DICE = Recipe(
    Settings(
        activation="sigmoid",
        loss="dice",
        optimizer="adamw",
        learning_rate=1e-4,
        weight_decay=1e-5,
        momentum=0.9,
        schedule="cosine",
        epochs=200,
        patience=20,
    )
)
SIGMOID_DICE_PAPER = Recipe(
    SIGMOID_DICE.settings | _PASSES | Settings(augmentation="flips and intensity"),
    (150, 192, 192),
    batch_size=1,
)

# The ensemble paper. It weights its classes, but does not say how, so the weight is our choice.
_WEIGHTED = Settings(tumour_weight=2)

STOCK = Recipe(Settings())
STOCK_PAPER = Recipe(_WEIGHTED | Settings(epochs=200), (128, 128, 128))

MEDNEXT = Recipe(
    Settings(optimizer="adamw", learning_rate=1e-3, momentum=0.9, epsilon=1e-4, checkpointing=True)
)
MEDNEXT_PAPER = Recipe(STOCK_PAPER.settings | Settings(checkpointing=True), (128, 128, 128))

SWIN_UNETR = Recipe(
    Settings(
        loss="dice and focal",
        optimizer="adamw",
        learning_rate=1e-4,
        momentum=0.9,
        schedule="cosine",
        checkpointing=True,
    )
)
SWIN_UNETR_PAPER = Recipe(
    SWIN_UNETR.settings
    | _WEIGHTED
    | _PASSES
    | Settings(epochs=250, momentum=0.99, patches_per_case=4)
    | Settings(tile_overlap=0.625, tile_blending="uniform", mirroring=False),
    (128, 128, 128),
    batch_size=4,
    epochs_by_task={"brats2023-ped": 650, "brats2024-ped": 650},
)
