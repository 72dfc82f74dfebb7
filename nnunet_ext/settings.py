"""Our block in a plans configuration. It travels with the model, so stock prediction can rebuild it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from nnunet_ext.storage import StoredRecord, validated

PLANS_KEY = "nnunet_ext"

Fraction = Annotated[float, Field(ge=0, lt=1)]


class Settings(StoredRecord):
    """The defaults are stock nnU-Net's. A trainer's recipe overrides them, and the plans override that."""

    recipe: Literal["default", "paper"] = "default"
    init_from: str | None = None

    epochs: PositiveInt = 1000
    steps_per_epoch: PositiveInt | None = 250
    validation_steps: PositiveInt | None = 50
    """None, here and above, is one pass over the cases."""
    patience: PositiveInt | None = None

    sampling: Literal["random", "passes"] = "random"
    patches_per_case: PositiveInt = 1
    augmentation: Literal["nnunet", "flips and intensity"] = "nnunet"
    case_memory: NonNegativeFloat | None = None
    """The most GiB of cases to keep on the device. None is whatever a GPU has to spare, or 1 on a CPU."""
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    """bfloat16 takes the place of a GPU's float16, and has float32's range."""

    optimizer: Literal["sgd", "adamw"] = "sgd"
    schedule: Literal["polynomial", "cosine"] = "polynomial"
    learning_rate: PositiveFloat = 1e-2
    weight_decay: NonNegativeFloat = 3e-5
    momentum: Fraction = 0.99
    """AdamW's first beta."""
    epsilon: PositiveFloat = 1e-8

    loss: Literal["dice", "dice and cross-entropy", "dice and focal"] = "dice and cross-entropy"
    tumour_weight: PositiveFloat = 1.0
    """What a tumour voxel weighs in the loss's second term, beside a background voxel."""

    width: Annotated[float, Field(gt=0, le=4)] = 1.0
    size: Literal["S", "B", "M", "L"] = "M"
    kernel: Literal[3, 5] = 3
    checkpointing: bool = False

    tile_overlap: Fraction = 0.5
    tile_blending: Literal["gaussian", "uniform"] = "gaussian"
    mirroring: bool = True

    # Training works these out from the trainer and dataset.json.
    activation: Literal["sigmoid", "softmax"] = "softmax"
    background_logit: bool = True
    encoder_channels: list[list[int]] = []

    @classmethod
    def of(cls, configuration: Mapping[str, Any]) -> Self:
        where = f"the {PLANS_KEY} block of the plans"
        return validated(cls, configuration.get(PLANS_KEY, {}), where, "Write it with `nnunet-ext configure`")

    @property
    def chosen(self) -> dict[str, Any]:
        """Only the settings that were given."""
        return self.model_dump(include={"format_version", *self.model_fields_set})

    def __or__(self, other: "Settings") -> "Settings":
        return Settings(**(self.chosen | other.chosen))
