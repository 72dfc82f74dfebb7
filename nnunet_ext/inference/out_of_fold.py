"""What each model made of the cases that it was not trained on."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from nnunet_ext.cases.sequence_names import get_stem
from nnunet_ext.errors import InputError, listing
from nnunet_ext.folds import leaked_cases
from nnunet_ext.inference.combination import Opinion, combined, common_channels
from nnunet_ext.inference.models import Model
from nnunet_ext.inference.probabilities import SavedPredictions, as_fractions
from nnunet_ext.tasks import Task
from nnunet_ext.volumes import Grid, Volume

log = logging.getLogger(__name__)

Saved = tuple[SavedPredictions, Path]


def out_of_fold_masks(model: Model, task: Task) -> dict[str, Saved]:
    """By case. The fold `all` has seen every case, and so gives none."""
    if any(path.suffix == ".safetensors" for path in model.weight_files.values()):
        raise InputError.at(model.folder, "is part of a pipeline", "Give the folders that training wrote")
    found: dict[str, Saved] = {}
    for fold in filter(str.isdecimal, model.weight_files):
        folder = model.directory.get_validation_directory(fold)
        remedy = "Run its nnUNetv2_train command again with --val, and for a stock trainer --npz"
        if not (folder / "summary.json").is_file():
            raise InputError.at(folder, "holds no finished validation", remedy)
        saved = SavedPredictions(folder, task)
        for mask in model.directory.list_validation_masks(fold):
            if not saved.file(mask):
                raise InputError.at(mask, "has no saved probabilities", remedy)
            found.setdefault(get_stem(mask.name), (saved, mask))
    if not found:
        raise InputError.at(model.folder, "has no out-of-fold results", "Train the folds 0 to 4, not `all`")
    return found


def shared_cases(members: Sequence[Mapping[str, Saved]]) -> dict[str, list[Saved]]:
    every = sorted(set().union(*members))
    shared = {case: [member[case] for member in members] for case in every if all(case in m for m in members)}
    if left_out := [case for case in every if case not in shared]:
        log.warning("Not every model has an out-of-fold result for %s.", listing(left_out, 3))
    return shared


def without_leaks(saved: Mapping[str, list[Saved]], patients: Mapping[str, str]) -> dict[str, list[Saved]]:
    folds = {case: tuple(member.folder for member, _ in members) for case, members in saved.items()}
    leaked = leaked_cases(folds, patients)
    return {case: members for case, members in saved.items() if case not in leaked}


class Opinions:
    """All members' probabilities for one case, at just the voxels that some weights could call tumour."""

    def __init__(self, members: Sequence[Saved], grid: Grid) -> None:
        self.grid, self.members = grid, [saved for saved, _ in members]
        flat = [saved.read(mask, grid).permute(0, 3, 2, 1).flatten(1) for saved, mask in members]
        # A mean can beat the background only where one member's channels add up to more than a half.
        likely = torch.zeros(flat[0].shape[1], dtype=torch.bool)
        for values in flat:
            half = 0.5 / len(values) if values.is_floating_point() else 127 // len(values)
            likely |= values.amax(0) >= half
        self.voxels = np.flatnonzero(likely.numpy())
        self.values = [as_fractions(values[:, torch.from_numpy(self.voxels)]) for values in flat]

    def mask(self, shares: Sequence[float]) -> Volume:
        """As `predict` would give it with these weights."""
        used = [index for index, share in enumerate(shares) if share]
        common = common_channels([(self.members[i].folder, self.members[i].channels) for i in used])
        opinions = (Opinion(self.values[i], self.members[i].channels, shares[i]) for i in used)
        labels = np.zeros(self.grid.shape, np.uint8, order="F")
        labels.ravel("F")[self.voxels] = common.decode(combined(opinions, common)).numpy()
        return Volume(labels, self.grid)
