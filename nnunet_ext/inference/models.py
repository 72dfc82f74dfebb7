"""A trained model on disk, and the network that it describes."""

import importlib.metadata
import inspect
import io
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from nnunet_ext.compatibility import require_supported_versions
from nnunet_ext.dataset_json import DatasetJson, read_dataset_json
from nnunet_ext.errors import InputError, UsageError, first_line, listing
from nnunet_ext.inference.frames import axis_codes, reorients
from nnunet_ext.io.hashing import hash_file
from nnunet_ext.nnunet.checkpoints import read_checkpoint
from nnunet_ext.nnunet.model_directory import ALL_FOLD, FINAL_CHECKPOINT, PLANS_FILE, ModelDirectory
from nnunet_ext.nnunet.plans_validation import validate_planned_code
from nnunet_ext.settings import Settings
from nnunet_ext.storage import PathLike, read_json
from nnunet_ext.volumes import read_grid

log = logging.getLogger(__name__)

Folds = Sequence[int | str] | None

_COPY_AGAIN = "Copy the model's folder again, whole"
# These trainers need not be imported, which takes seconds.
_OF_THE_PLANNED_NETWORK = ("nnUNetTrainer", "nnUNetTrainerFast")


@dataclass(frozen=True)
class Model:
    """`folder` holds nnU-Net's `plans.json` and `dataset.json`."""

    folder: Path
    trainer: str
    configuration_name: str
    mirror_axes: tuple[int, ...]
    weight_files: dict[str, Path]
    """By fold: a checkpoint, or a pipeline's safetensors."""
    stored_as: str | None
    """The commonest axis codes among its training scans' files, such as LPS, if it is needed and known."""
    weight_digests: dict[str, str] = field(default_factory=dict)
    """By fold, the SHA-256 that a pipeline records for the file."""

    @classmethod
    def read(cls, folder: PathLike, folds: Folds = None) -> "Model":
        """Without `folds`, all finished ones are taken, and the fold `all` only if there is no other."""
        require_supported_versions()
        folder = Path(folder)
        directory = ModelDirectory(folder)
        if not directory.plans_path.is_file():
            near = [
                path.parent for path in (*folder.glob(f"*/{PLANS_FILE}"), *folder.parent.glob(PLANS_FILE))
            ]
            remedy = f"Give {listing(near, 3)}" if near else "Give a model or a pipeline, and scans before -m"
            raise InputError.at(folder, "is not a model's folder, since it has no plans.json", remedy)
        files = {fold: directory.get_checkpoint_path(fold) for fold in directory.list_folds()}
        finished = {fold: path for fold, path in files.items() if path.is_file()}
        if not finished:
            raise InputError.at(folder, f"has no fold with a {FINAL_CHECKPOINT}", "Train a fold to its end")
        if folds is None:
            folds = [fold for fold in finished if fold != ALL_FOLD] or [ALL_FOLD]
            if unfinished := sorted(files.keys() - finished.keys()):
                log.warning("%s: unfinished folds are left out: %s.", folder, listing(unfinished))
        chosen = chosen_folds(finished, folds, folder)
        first = next(iter(chosen.values()))
        checkpoint = read_checkpoint(first, lazily=True)
        try:
            trainer, configuration = checkpoint["trainer_name"], checkpoint["init_args"]["configuration"]
        except (KeyError, TypeError):
            raise InputError.at(first, "is not a checkpoint of nnU-Net v2", _COPY_AGAIN) from None
        mirror_axes = tuple(checkpoint.get("inference_allowed_mirroring_axes") or ())
        model = cls(folder, trainer, configuration, mirror_axes, chosen, None)
        return model if model.orientation else replace(model, stored_as=_commonest_orientation(directory))

    @property
    def directory(self) -> ModelDirectory:
        return ModelDirectory(self.folder)

    @property
    def description(self) -> Path:
        return self.directory.dataset_json_path

    @property
    def files(self) -> list[Path]:
        return [self.directory.plans_path, self.description, *self.weight_files.values()]

    @cached_property
    def dataset(self) -> DatasetJson:
        return read_dataset_json(self.description)

    @cached_property
    def plans(self) -> PlansManager:
        return PlansManager(read_json(self.directory.plans_path))

    @cached_property
    def configuration(self) -> ConfigurationManager:
        with self.following_plans():
            configuration = self.plans.get_configuration(self.configuration_name)
            validate_planned_code(self.plans, configuration, self.directory)
        if configuration.previous_stage_name:
            raise InputError.at(
                self.folder, "is the second stage of a cascade", "Run it with nnUNetv2_predict"
            )
        return configuration

    @cached_property
    def settings(self) -> Settings:
        return Settings.of(self.configuration.configuration)

    @property
    def orientation(self) -> str | None:
        """The axis codes of the scans that the network saw."""
        with self.following_plans():
            return "RAS" if reorients(self.plans.plans["image_reader_writer"]) else self.stored_as

    @property
    def is_self_contained(self) -> bool:
        """Whether nnU-Net and nnunet-ext alone can build it."""
        homes = ("nnunetv2.", "nnunet_ext.")
        return self.trainer in _OF_THE_PLANNED_NETWORK or self._trainer_class().__module__.startswith(homes)

    def build_network(self) -> nn.Module:
        """In evaluation mode, without deep supervision, and not yet with any fold's weights."""
        with self.following_plans():
            return self._built_network().eval().requires_grad_(False)

    @contextmanager
    def following_plans(self) -> Iterator[None]:
        """Plans may name a class from a fork of nnU-Net, or be cut short."""
        try:
            yield
        except (ImportError, RuntimeError, KeyError, TypeError, AttributeError, AssertionError) as error:
            cause = f"cannot be followed ({type(error).__name__}: {' '.join(str(error).split())[:150]})"
            remedy = "Install the package that the model was trained with, or copy the file again"
            raise InputError.at(self.directory.plans_path, cause, remedy) from None

    def _built_network(self) -> nn.Module:
        plan, inputs = self.configuration, len(self.dataset.sequences)
        outputs = self.plans.get_label_manager(read_json(self.description)).num_segmentation_heads
        planned = (
            plan.network_arch_class_name,
            plan.network_arch_init_kwargs,
            plan.network_arch_init_kwargs_req_import,
        )
        network: nn.Module
        if self.trainer in _OF_THE_PLANNED_NETWORK:
            network = get_network_from_plans(*planned, inputs, outputs, False, deep_supervision=False)
        else:
            build = self._trainer_class().build_network_architecture
            # Trainers written before nnU-Net 2.7 take the architecture in place of the plans.
            given = (self.plans, plan) if "plans_manager" in inspect.signature(build).parameters else planned
            network = build(*given, inputs, outputs, enable_deep_supervision=False)
        return network

    def load_fold(self, network: nn.Module, fold: str) -> None:
        path = self.weight_files[fold]
        if (expected := self.weight_digests.get(fold)) and (actual := hash_file(path)) != expected:
            cause = f"is damaged: its SHA-256 is {actual}, but the pipeline records {expected}"
            raise InputError.at(path, cause, _COPY_AGAIN)
        try:
            is_plain = path.suffix == ".safetensors"
            stored = load_file(path) if is_plain else read_checkpoint(path, lazily=True)["network_weights"]
            outcome = network.load_state_dict(stored, strict=False)
            if misfits := [*outcome.unexpected_keys, *(distinct_tensors(network).keys() - stored.keys())]:
                raise KeyError(min(misfits))
        except (OSError, RuntimeError, KeyError, SafetensorError) as error:
            cause = f"does not hold the weights that the plans describe ({first_line(error)[:120]})"
            raise InputError.at(path, cause, _COPY_AGAIN) from None

    def _trainer_class(self) -> Any:
        from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

        # Trainers are found by name, as nnU-Net finds them, but ours need no nnUNet_extTrainer.
        ours = importlib.import_module("nnunet_ext.trainers.registry")
        if self.trainer in ours.__all__:
            return getattr(ours, self.trainer)
        try:
            with redirect_stdout(io.StringIO()):
                return recursive_find_trainer_class_by_name(self.trainer)
        except RuntimeError:
            version = importlib.metadata.version("nnunet-ext")
            cause = f"was trained by {self.trainer}, which neither nnU-Net nor nnunet-ext {version} has"
            remedy = "Upgrade nnunet-ext, or set nnUNet_extTrainer to the folder with that trainer"
            raise InputError.at(self.folder, cause, remedy) from None


def _commonest_orientation(directory: ModelDirectory) -> str | None:
    """The validation masks have their scans' geometry."""
    codes: Counter[str] = Counter()
    masks = [path for fold in directory.list_folds() for path in directory.list_validation_masks(fold)]
    for path in masks[:50]:
        with suppress(InputError):
            codes[axis_codes(read_grid(path))] += 1
    return max(codes, key=codes.__getitem__, default=None)


def distinct_tensors(network: nn.Module) -> dict[str, Tensor]:
    """nnU-Net's networks list a tensor under up to four names. This has each under its first."""
    named = reversed(network.state_dict(keep_vars=True).items())
    return dict({id(tensor): (name, tensor.detach()) for name, tensor in named}.values())


def chosen_folds(files: dict[str, Path], folds: Iterable[int | str], where: Path) -> dict[str, Path]:
    names = [str(fold).strip().lower() for fold in folds]
    if not names or not set(names) <= files.keys():
        cause = f"has the finished folds {listing(files)}, not {listing(names) or 'none'}"
        raise UsageError.at(where, cause, "Choose among those with --folds")
    return {fold: path for fold, path in files.items() if fold in names}
