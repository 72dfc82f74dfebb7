"""A case: the files that share one ID, by type and sequence."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from nnunet_ext.errors import InputError, listing
from nnunet_ext.volumes import Volume, read_frames

Kind = Literal["image", "mask", "automatic mask", "other"]

# Output names add a channel number, a suffix and a temporary prefix, within a limit of 255 bytes.
MAX_ID_BYTES = 200
# Python decodes the bytes of a file name that are not UTF-8 to these code points.
_SURROGATE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class CaseFile:
    """A volume file, with the meaning that its path or its row in a table gives it."""

    path: Path
    case: str
    kind: Kind
    sequences: tuple[str, ...] = ()
    """One for an image, or one for each frame of a 4D image."""
    patient: str | None = None
    case_key: tuple[str, ...] = field(default=(), compare=False)
    """The path components that identify the case. Files with different keys are never one case."""
    is_inferred: bool = False
    """Whether the sequence comes from a series description, and not from an exact suffix."""
    ignore_reason: str = "is named as neither a sequence nor a mask"
    """Applies if `kind` is "other"."""

    def mark_ignored(self, reason: str) -> Self:
        return replace(self, kind="other", sequences=(), ignore_reason=reason)


@dataclass(frozen=True)
class Case:
    id: str
    files: tuple[CaseFile, ...]

    @property
    def folder(self) -> Path:
        return self.files[0].path.parent

    @property
    def stated_patient(self) -> str | None:
        return next((file.patient for file in self.files if file.patient), None)

    @property
    def is_held_out(self) -> bool:
        return any(file.path.parent.name == "labelsTs" for file in self.files)

    @property
    def sequences(self) -> set[str]:
        return {sequence for file in self.files for sequence in file.sequences}

    def image(self, sequence: str) -> CaseFile:
        validate_case_id(self.id, self.files[0].path)
        file = _get_single_file(sequence, [file for file in self.files if sequence in file.sequences])
        if file is not None:
            return file
        if not self.sequences:
            remedy = "Move it into its case's directory under that case's ID, or list it in a table of paths"
            raise InputError.at(self.files[0].path, "is a mask of a case that has no images", remedy)
        remedy = f"Add it, for example as {self.id}-{sequence}.nii.gz, or take the case out"
        raise InputError.at(self.folder, f"has no {sequence} image", remedy)

    def read_image(self, sequence: str) -> Volume:
        file = self.image(sequence)
        return read_frames(file.path, len(file.sequences))[file.sequences.index(sequence)]

    def mask(self) -> CaseFile | None:
        """Return the expert's mask, or else an automatic one."""
        expert = [file for file in self.files if file.kind == "mask"]
        automatic = [file for file in self.files if file.kind == "automatic mask"]
        return _get_single_file("mask", expert or automatic)


def validate_case_id(case_id: str, path: Path) -> None:
    """Raise `InputError` for `path` unless `case_id` can name output files and be stored as UTF-8."""
    remedy = "Rename the case, or give it another ID in a table of paths"
    if _SURROGATE.search(case_id):
        raise InputError.at(path, "has a case ID that is not valid UTF-8", remedy)
    if (byte_count := len(os.fsencode(case_id))) > MAX_ID_BYTES:
        cause = f"has a case ID of {byte_count} bytes, and the limit is {MAX_ID_BYTES}"
        raise InputError.at(path, cause, remedy)


def group_by_case(files: Iterable[CaseFile]) -> list[Case]:
    """Group `files` by case ID, ignoring letter case."""
    groups = defaultdict(list)
    for file in files:
        groups[file.case.casefold()].append(file)
    return [Case(group[0].case, tuple(group)) for _, group in sorted(groups.items())]


def _get_single_file(file_type: str, files: Sequence[CaseFile]) -> CaseFile | None:
    if len(files) > 1:
        paths = listing(file.path for file in files)
        remedy = "If they are copies, keep one. If they are different scans, give them their own IDs in a CSV"
        raise InputError.at(paths, f"each claims to be the case's {file_type}", remedy)
    return files[0] if files else None
