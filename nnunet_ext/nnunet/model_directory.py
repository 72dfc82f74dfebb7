"""The layout of a directory that nnU-Net's training writes."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

PLANS_FILE = "plans.json"
FINAL_CHECKPOINT = "checkpoint_final.pth"
# The fold that trains on every case, and so has no out-of-fold results.
ALL_FOLD = "all"
_VALIDATION = "validation"


class Plans(BaseModel):
    """The keys of a plans file that are read without importing nnU-Net."""

    configurations: dict[str, dict[str, Any]]


class PredictionPlans(Plans):
    """With the reader, whose axis order saved probabilities have."""

    image_reader_writer: str


@dataclass(frozen=True)
class ModelDirectory:
    """A `TRAINER__PLANS__CONFIGURATION` directory, or a pipeline's member. It need not exist yet."""

    path: Path

    @property
    def plans_path(self) -> Path:
        return self.path / PLANS_FILE

    @property
    def dataset_json_path(self) -> Path:
        return self.path / "dataset.json"

    def get_fold_directory(self, fold: int | str) -> Path:
        return self.path / f"fold_{fold}"

    def get_checkpoint_path(self, fold: int | str) -> Path:
        return self.get_fold_directory(fold) / FINAL_CHECKPOINT

    def get_safetensors_path(self, fold: int | str) -> Path:
        return self.get_fold_directory(fold).with_name(f"fold_{fold}.safetensors")

    def get_validation_directory(self, fold: int | str) -> Path:
        return self.get_fold_directory(fold) / _VALIDATION

    def list_folds(self) -> list[str]:
        """Return the folds that have a directory, finished or not."""
        return [fold for path in sorted(self.path.glob("fold_*")) if (fold := parse_fold(path))]

    def list_checkpoints(self, pattern: str = "*.pth") -> list[Path]:
        return [
            path for fold in self.list_folds() for path in sorted(self.get_fold_directory(fold).glob(pattern))
        ]

    def list_validation_masks(self, fold: int | str) -> list[Path]:
        return sorted(self.get_validation_directory(fold).glob("[!.]*.nii*"))


def parse_fold(directory: Path) -> str | None:
    """Return the fold that trains in `directory`, such as "0" or "all", or None for any other directory."""
    match = re.fullmatch(rf"fold_(\d+|{ALL_FOLD})", directory.name)
    return match[1] if match else None


def parse_validation_fold(directory: Path) -> str | None:
    """Return the fold whose validation masks are in `directory`, or None for any other directory."""
    return parse_fold(directory.parent) if directory.name == _VALIDATION else None
