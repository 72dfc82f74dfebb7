"""nnU-Net's three folders, and the data sets in them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nnunet_ext.errors import InputError, UsageError, listing
from nnunet_ext.io.atomic import TEMPORARY_PATTERN, remove_path
from nnunet_ext.io.locking import LockedError, lock_output
from nnunet_ext.storage import PathLike

VARIABLES = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")


@dataclass(frozen=True)
class Workspace:
    raw: Path
    preprocessed: Path
    results: Path

    @classmethod
    def locate(cls, workdir: PathLike | None = None) -> Self:
        """The folders under `workdir`, or else those that nnU-Net's variables name."""
        if workdir is not None:
            return cls(*(Path(workdir).expanduser().resolve() / name for name in VARIABLES))
        if unset := [name for name in VARIABLES if not os.environ.get(name)]:
            remedy = 'Pass --workdir, or run: eval "$(nnunet-ext env WORKDIR)"'
            raise UsageError.at(listing(unset), "not set", remedy)
        return cls(*(Path(os.environ[name]) for name in VARIABLES))

    @property
    def folders(self) -> tuple[Path, Path, Path]:
        return self.raw, self.preprocessed, self.results

    def dataset_name(self, dataset: int | str) -> str | None:
        """The folder name of a data set given by ID or name, or None if there is no such data set."""
        names = {entry.name for folder in self.folders for entry in folder.glob("Dataset*") if entry.is_dir()}
        if not str(dataset).isdecimal():
            return str(dataset) if dataset in names else None
        matches = sorted(name for name in names if name.startswith(f"Dataset{int(dataset):03d}_"))
        if len(matches) > 1:
            raise InputError.at(listing(matches), "share one ID", "Rename or remove all but one")
        return matches[0] if matches else None

    @contextmanager
    def lock_dataset(self, dataset: int | str) -> Iterator[None]:
        """Lock a raw data set by ID or name, and remove the staging directories of killed conversions."""
        prefix = (
            f"Dataset{int(dataset):03d}"
            if str(dataset).isdecimal()
            else Path(str(dataset)).name.partition("_")[0]
        )
        with lock_output(self.raw / prefix):
            for leftover in list(self.raw.glob(TEMPORARY_PATTERN)):
                if match := re.search(r"-(Dataset\d+)_", leftover.name):
                    # Another ID's staging directory is abandoned only if its lock is free.
                    with (
                        suppress(LockedError),
                        nullcontext() if match[1] == prefix else lock_output(self.raw / match[1]),
                    ):
                        remove_path(leftover)
            yield
