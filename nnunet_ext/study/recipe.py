"""A study's recipe: a small TOML file, which may build on another."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, field_validator, model_validator

from nnunet_ext.errors import InputError, UsageError, listing
from nnunet_ext.folds import FOLD_COUNT
from nnunet_ext.postprocessing.subtypes import Preset
from nnunet_ext.settings import Fraction, Settings
from nnunet_ext.storage import PathLike, Record, read_text, validated

SHIPPED = Path(__file__).with_name("recipes")
# What the result of `fit` is called, beside the networks.
FITTED = "fitted"

_REMEDY = "Correct it, following docs/studies.md"

# At full width. They serve the estimate of disk space, and spare most recipes the import of the trainers.
PARAMETERS = {
    "nnUNetTrainerFast": 31e6,
    "nnUNetTrainerMedNeXt": 18e6,
    "nnUNetTrainerMultiEncoderSE": 11e6,
    "nnUNetTrainerSegFormer3D": 4.5e6,
    "nnUNetTrainerSwinUNETR": 62e6,
}

Metric = Literal["dice", "precision", "recall", "hd95", "lesion_dice", "lesion_hd95"]
Side = Annotated[int, Field(ge=8, le=1024)]


def _unreserved(name: str) -> str:
    if name == FITTED or name.startswith(("2d", "3d_")):
        raise ValueError("is taken, so give the network another name")
    return name


def _registered(trainer: str) -> str:
    if trainer not in PARAMETERS:
        from nnunet_ext.trainers.registry import __all__ as known

        if trainer not in known:
            raise ValueError(f"must be one of {listing(known)}")
    return trainer


NetworkName = Annotated[
    str, Field(pattern=r"^[a-z0-9]+([-_][a-z0-9]+)*$", max_length=40), AfterValidator(_unreserved)
]


class Training(Settings):
    patch_size: tuple[Side, Side, Side] | None = None
    batch_size: PositiveInt | None = None

    @field_validator("activation", "background_logit", "encoder_channels", "format_version", mode="before")
    @classmethod
    def _refuse_derived(cls, _: object) -> None:
        raise ValueError("is worked out by training, so leave it out")


class Network(Training):
    trainer: Annotated[str, AfterValidator(_registered)]


class Recipe(Record):
    test_fraction: Fraction = 0.2
    folds: Annotated[int, Field(ge=1, le=FOLD_COUNT)] = FOLD_COUNT
    """How many of the five to train."""
    regions: bool = False
    preset: Preset = "default"
    start_from: str | None = None

    training: Training = Training()
    networks: Annotated[dict[NetworkName, Network], Field(min_length=1)]

    vote: bool = False
    fit: bool = False
    mirrors: Literal[0, 1, 2, 8] = 2

    baseline: str | None = None
    metrics: Annotated[tuple[Metric, ...], Field(min_length=1)] = ("dice", "lesion_dice")
    measure_cost: bool = False

    @model_validator(mode="after")
    def _check_baseline(self) -> Self:
        if self.baseline and self.baseline not in self.networks:
            raise ValueError(f"baseline must be one of {listing(self.networks)}, or false")
        return self

    @property
    def methods(self) -> list[str]:
        """Everything that predicts the test set."""
        return [*self.networks, FITTED] if self.fit else list(self.networks)

    @property
    def main_method(self) -> str:
        """What predicts the external and the unlabelled scans."""
        return FITTED if self.fit else min(self.networks, key=lambda name: name == self.baseline)

    def settings_of(self, network: str) -> dict[str, Any]:
        """Only what the recipe states, so that the trainer's own defaults fill in the rest."""
        shared, own = self.training, self.networks[network]
        return shared.model_dump(exclude_unset=True) | own.model_dump(exclude_unset=True)


def read_recipe(recipe: PathLike) -> Recipe:
    """A shipped recipe by name, or a user's own by the path of its TOML file."""
    path = _locate(str(recipe), Path(), "--recipe")
    content = _inherited(path, [])
    # TOML has no null, so `false` takes away what the base recipe has.
    for key in ("baseline", "start_from"):
        content[key] = content.get(key) or None
    if isinstance(networks := content.get("networks"), dict):
        content["networks"] = {name: network for name, network in networks.items() if network is not False}
    try:
        return validated(Recipe, content, path, _REMEDY)
    except InputError as error:
        raise UsageError(*error.problems) from None


def _locate(name: str, beside: Path, where: Path | str) -> Path:
    if name.lower().endswith(".toml"):
        return beside / Path(name).expanduser()
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}
    if name not in shipped:
        raise UsageError.at(
            where, f"{name} is not a recipe", f"Give a TOML file, or one of {listing(shipped)}"
        )
    return shipped[name]


def _inherited(path: Path, descendants: list[Path]) -> dict[str, Any]:
    if path.resolve() in descendants:
        raise UsageError.at(path, "based_on: leads back to this file", _REMEDY)
    try:
        own = _with_absolute_paths(tomllib.loads(read_text(path)), path.parent)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError.at(path, f"is not valid TOML ({error})", _REMEDY) from None
    if "based_on" not in own:
        return own
    base = _locate(str(own.pop("based_on")), path.parent, f"{path}: based_on")
    return _merged(_inherited(base, [*descendants, path.resolve()]), own)


def _with_absolute_paths(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A path counts from the file that states it."""
    for key, value in table.items():
        if isinstance(value, dict):
            _with_absolute_paths(value, folder)
        elif key in ("start_from", "init_from") and isinstance(value, str):
            table[key] = str((folder / Path(value).expanduser()).resolve())
    return table


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: _merged(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in own.items()
    }
