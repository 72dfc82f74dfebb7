"""Saved probabilities: our compact NIfTI files, and nnU-Net's `.npz`."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nnunet_ext.cases.sequence_names import get_stem
from nnunet_ext.dataset_json import PROBABILITY_FOLDER, find_dataset_json, read_dataset_json
from nnunet_ext.errors import InputError
from nnunet_ext.inference import npz
from nnunet_ext.inference.frames import Frame
from nnunet_ext.inference.meaning import Activation, Channels, activation_of, probabilities_of
from nnunet_ext.io.atomic import write_atomically
from nnunet_ext.morphology import Box
from nnunet_ext.nnunet.model_directory import ModelDirectory, PredictionPlans
from nnunet_ext.settings import PLANS_KEY, Settings
from nnunet_ext.storage import read_json, validated
from nnunet_ext.tasks import Task
from nnunet_ext.volumes import Grid, Volume, encode_volume, read_frames, read_grid

# Each divides 255, and each is odd, so that rounding never carries a probability across one half.
LEVELS = (255, 51, 15, 3, 1)


def write_probabilities(
    path: Path, values: Tensor, grid: Grid, box: Box = (slice(None),) * 3, max_bytes: float = np.inf
) -> None:
    """One frame of bytes for each channel, scaled to 0 to 1. Fewer levels are used if the size needs it."""
    stored = np.zeros((*grid.shape, len(values)), np.uint8, order="F")
    for levels in LEVELS:
        stored[box] = ((values * levels).round_().byte() * (255 // levels)).movedim(0, -1).cpu().numpy()
        if len(content := encode_volume(Volume(stored, grid), slope=1 / 255)) <= max_bytes:
            break
    with write_atomically(path) as scratch:
        scratch.write_bytes(content)


class SavedPredictions:
    """A folder from `predict`, from `nnUNetv2_predict`, or from a fold's final validation."""

    def __init__(self, folder: Path, task: Task) -> None:
        compact = folder / PROBABILITY_FOLDER / "dataset.json"
        described = compact if compact.is_file() else find_dataset_json(folder)
        self.folder = folder
        self.channels = (
            Channels.recorded_in(described, task) if described else Channels.of_tissues(task.labels.values())
        )

    def file(self, mask: Path) -> Path | None:
        """What holds the probabilities behind a mask."""
        case = get_stem(mask.name)
        places = (self.folder / PROBABILITY_FOLDER / f"{case}.nii.gz", mask.with_name(f"{case}.npz"))
        return next((path for path in places if path.is_file()), None)

    def read(self, mask: Path, target: Grid) -> Tensor:
        """In `target`'s axis order, as float32, or as bytes in which 255 is certainty."""
        path = self.file(mask)
        if path is None:
            remedy = "Predict with --save_probabilities or --probabilities, or validate with --val --npz"
            raise InputError.at(mask, "has no saved probabilities", remedy)
        if path.suffix == ".npz":
            grid = read_grid(mask)
            values = self._read_npz(path, grid)
            if grid.is_stored_as(target):
                return values
            frames = [Volume(channel.numpy(), grid) for channel in values]
        else:
            frames = read_frames(path, len(self.channels.covered), scaled=False)
        # Stacking in the files' own memory order is several times faster.
        return torch.from_numpy(np.stack([frame.on(target).data.T for frame in frames])).permute(0, 3, 2, 1)

    @cached_property
    def _reader_and_activation(self) -> tuple[str, Activation]:
        description = description_of(self.folder)
        path = ModelDirectory(description.parent).plans_path
        plans = validated(PredictionPlans, read_json(path), path, "Use the file that nnU-Net wrote")
        # Training records the activation in the one configuration that it used.
        trained = (c for c in plans.configurations.values() if "activation" in c.get(PLANS_KEY, {}))
        settings = Settings.of(next(trained, {}))
        return plans.image_reader_writer, activation_of(read_dataset_json(description), settings)

    def _read_npz(self, path: Path, grid: Grid) -> Tensor:
        reader, activation = self._reader_and_activation
        count = len(self.channels.covered) + (activation != "region sigmoids")
        values = np.empty((count, *grid.shape[::-1]), np.float32).transpose(0, 3, 2, 1)
        try:
            npz.read_into(Frame.of_reader(grid, reader).entered(values), path, "probabilities")
        except npz.DAMAGE as error:
            cause = f"is damaged or not for {grid.path} ({error})"
            raise InputError.at(path, cause, "Predict this case again") from None
        saved = torch.from_numpy(values)
        if activation == "tissue sigmoids":  # nnU-Net took these for softmax logits
            return probabilities_of(saved.clamp_min_(1e-38).log_(), activation)
        return saved[1:] if activation == "softmax" else saved


def as_fractions(values: Tensor) -> Tensor:
    return values if values.is_floating_point() else values / 255


def description_of(folder: Path) -> Path:
    if not (path := find_dataset_json(folder)):
        remedy = "Give the folder as nnUNetv2_predict or predict wrote it. For --vote, --task is enough"
        raise InputError.at(folder, "has no dataset.json to tell what its labels mean", remedy)
    return path
