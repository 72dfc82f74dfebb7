"""Add a named configuration to a data set's plans."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_ext.errors import InputError, UsageError, listing
from nnunet_ext.io.locking import UPDATE_TIMEOUT_SECONDS, lock_output
from nnunet_ext.nnunet.model_directory import ModelDirectory, Plans
from nnunet_ext.settings import PLANS_KEY, Settings
from nnunet_ext.storage import PathLike, read_json, validated, write_json
from nnunet_ext.workspace import Workspace

# These change how a step is computed but not what it computes, so a run can continue under other values.
RESOURCE_SETTINGS = {"case_memory", "checkpointing", "precision"}


@dataclass(frozen=True)
class Configuration:
    dataset: str
    name: str
    plans_file: Path
    content: dict[str, Any]


def configure(
    dataset: int | str,
    name: str,
    *,
    base: str = "3d_fullres",
    plans: str = "nnUNetPlans",
    patch_size: Sequence[int] | None = None,
    batch_size: int | None = None,
    settings: Mapping[str, object] | None = None,
    workdir: PathLike | None = None,
    guard_runs: bool = True,
) -> Configuration:
    """Derive the configuration `name` from `base`. It shares that one's preprocessed data.

    `settings` are fields of `Settings`, such as `{"epochs": 50}`. `patch_size` is in nnU-Net's axis order.
    With `guard_runs`, a configuration that has been trained can change only its `RESOURCE_SETTINGS`.
    """
    if not re.fullmatch(r"[A-Za-z0-9]+([-_.][A-Za-z0-9]+)*", name):
        remedy = "Use letters and digits, with single - _ or . between them"
        raise UsageError.at(name, "cannot be part of a model folder's name", remedy)
    workspace = Workspace.locate(workdir)
    dataset_name = workspace.dataset_name(dataset)
    if dataset_name is None:
        raise InputError.at(workspace.raw, f"has no data set {dataset}", "Run `nnunet-ext convert` first")
    path = workspace.preprocessed / dataset_name / f"{plans}.json"
    if not path.is_file():
        raise InputError.at(
            path, "does not exist", f"Run nnUNetv2_plan_and_preprocess for data set {dataset}"
        )
    with lock_output(path, UPDATE_TIMEOUT_SECONDS):
        content = read_json(path)
        configurations = validated(Plans, content, path, "Plan the data set again").configurations

        ancestors = _lineage(configurations, base, path)
        if name in ancestors or (name in configurations and PLANS_KEY not in configurations[name]):
            raise UsageError.at(path, f"needs its configuration {name} as it is", "Choose another name")
        inherited = {
            key: value for parent in reversed(ancestors) for key, value in configurations[parent].items()
        }
        if inherited.get("previous_stage"):
            cause = (
                "is the second stage of a cascade, which finds the first one's masks only under its own name"
            )
            raise UsageError.at(base, cause, "Train it as it is, or choose another --base")
        entry = {"inherits_from": base, **_sizes(inherited, patch_size, batch_size)}
        # nnU-Net inherits whole keys, so the base's settings are repeated here.
        entry[PLANS_KEY] = _merged_settings(inherited, dict(settings or {})).chosen

        if guard_runs and _essence(entry) != _essence(configurations.get(name, entry)):
            affected = [other for other in configurations if name in _lineage(configurations, other, path)]
            for other in affected:
                for model_path in (workspace.results / dataset_name).glob(f"*__{plans}__{other}"):
                    if ModelDirectory(model_path).list_checkpoints():
                        cause = f"was trained with other settings for {name}"
                        raise InputError.at(model_path, cause, "Choose another name, or delete that folder")
        content["configurations"][name] = entry
        write_json(path, content)
    return Configuration(dataset_name, name, path, entry)


def sizes_chosen_for(plans: dict[str, Any], name: str) -> dict[str, Any]:
    """The patch and batch sizes that a user gave, as opposed to those that nnU-Net planned."""
    ours = [entry for entry in reversed(_entries(plans, name)) if PLANS_KEY in entry]
    return {key: entry[key] for entry in ours for key in ("patch_size", "batch_size") if key in entry}


def width_applied_to(plans: dict[str, Any], name: str) -> float:
    """The width that the architecture already has, as it may in the plans saved with a model."""
    settings = Settings.of(next(entry for entry in _entries(plans, name) if "architecture" in entry))
    was_trained = "activation" in settings.model_fields_set
    return settings.width if was_trained else 1.0


def _essence(entry: dict[str, Any]) -> dict[str, Any]:
    return entry | {PLANS_KEY: {k: v for k, v in entry[PLANS_KEY].items() if k not in RESOURCE_SETTINGS}}


def _entries(plans: dict[str, Any], name: str) -> list[dict[str, Any]]:
    return [plans["configurations"][each] for each in _lineage(plans["configurations"], name, Path("plans"))]


def _lineage(configurations: dict[str, dict[str, Any]], name: str | None, path: Path) -> list[str]:
    """`name`, then each configuration that it inherits from."""
    names: list[str] = []
    while name is not None and name not in names:
        if name not in configurations:
            raise UsageError.at(
                path, f"has no configuration {name}", f"Choose from {listing(configurations)}"
            )
        names.append(name)
        name = configurations[name].get("inherits_from")
    return names


def _sizes(
    inherited: dict[str, Any], patch_size: Sequence[int] | None, batch_size: int | None
) -> dict[str, Any]:
    sizes: dict[str, Any] = {}
    if patch_size is not None:
        axes = len(inherited["patch_size"])
        if len(patch_size) != axes or not all(8 <= side <= 1024 for side in patch_size):
            raise UsageError.at(
                "--patch-size", f"is {listing(patch_size)}", f"Give {axes} sides of 8 to 1024"
            )
        sizes["patch_size"] = list(patch_size)
    if batch_size is not None:
        if batch_size < 1:
            raise UsageError.at("--batch-size", f"is {batch_size}", "Give at least 1")
        sizes["batch_size"] = batch_size
    return sizes


def _merged_settings(inherited: dict[str, Any], settings: dict[str, object]) -> Settings:
    if start := settings.get("init_from"):
        settings["init_from"] = str(weights := Path(str(start)).expanduser().resolve())
        if not weights.is_file():
            raise InputError.at(weights, "is not a file", "Give a checkpoint, such as checkpoint_final.pth")
    chosen = Settings.of(inherited).chosen | {
        key: value for key, value in settings.items() if value is not None
    }
    try:
        return validated(Settings, chosen, "settings", "See `nnunet-ext configure --help`")
    except InputError as error:
        raise UsageError(*error.problems) from None
