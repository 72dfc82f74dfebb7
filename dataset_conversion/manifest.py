"""`manifest.json`: where each case of a converted data set came from."""

from collections.abc import Collection
from pathlib import Path
from typing import Self

from nnunet_ext.dataset_conversion.sources import SourceCase
from nnunet_ext.dataset_json import IGNORE_LABEL
from nnunet_ext.folds import merged_patients
from nnunet_ext.io.hashing import get_file_signature
from nnunet_ext.storage import Record, StoredRecord, read_json, validated
from nnunet_ext.tasks import Task
from nnunet_ext.volumes import list_volume_files

MANIFEST = "manifest.json"


class SourceFile(Record):
    """Size and time tell a later run whether the file has changed."""

    path: str
    bytes: int
    modified_ns: int

    @classmethod
    def at(cls, path: Path) -> Self:
        sizes, times = zip(*map(get_file_signature, list_volume_files(path)), strict=True)
        return cls(path=str(path.resolve()), bytes=sum(sizes), modified_ns=max(times))


class CaseEntry(Record):
    source_task: str
    patient: str
    labels: dict[int, str]
    """The tissue that each number stood for in the source."""
    images: dict[str, SourceFile]
    mask: SourceFile | None = None
    automatic_mask: bool = False
    held_out: bool = False
    """It came from `labelsTs`, or `split` moved it there."""

    @classmethod
    def of(cls, source: SourceCase, sequences: tuple[str, ...]) -> Self:
        mask = source.case.mask()
        return cls(
            source_task=source.task.name,
            patient=source.patient,
            labels=source.numbering.names,
            images={sequence: SourceFile.at(source.case.image(sequence).path) for sequence in sequences},
            mask=SourceFile.at(mask.path) if mask else None,
            automatic_mask=mask is not None and mask.kind == "automatic mask",
            held_out=source.case.is_held_out,
        )

    @property
    def is_training(self) -> bool:
        return self.mask is not None and not self.held_out

    @property
    def image_paths(self) -> set[str]:
        return {image.path for image in self.images.values()}

    def as_held_out(self) -> "CaseEntry":
        return self.model_copy(update={"held_out": True})

    def outputs(self, case: str) -> list[Path]:
        """The case's files within the data set: its channels in order, then any mask."""
        part = "Tr" if self.is_training else "Ts"
        images = [
            Path(f"images{part}", f"{case}_{channel:04d}.nii.gz") for channel in range(len(self.images))
        ]
        return [*images, Path(f"labels{part}", f"{case}.nii.gz")] if self.mask else images


class Manifest(StoredRecord):
    task: str | Task
    regions: bool
    cases: dict[str, CaseEntry] = {}
    same_scan_as: dict[str, str] = {}
    left_out: dict[str, str] = {}
    """Why each sound case was not taken."""
    mask_hashes: dict[str, str] = {}
    """By case, the SHA-256 of the mask as it was written, which reveals later corrections."""

    @classmethod
    def read(cls, path: Path) -> Self:
        return validated(cls, read_json(path), path, "Convert again under a new --dataset-id")

    def holding_out(self, cases: Collection[str]) -> "Manifest":
        moved = {case: self.cases[case].as_held_out() for case in cases if case in self.cases}
        return self.model_copy(update={"cases": self.cases | moved})

    @property
    def has_ignore_label(self) -> bool:
        return any(IGNORE_LABEL in entry.labels.values() for entry in self.cases.values() if entry.mask)

    @property
    def training_cases(self) -> dict[str, CaseEntry]:
        return {case: entry for case, entry in self.cases.items() if entry.is_training}

    @property
    def patients(self) -> dict[str, str]:
        return merged_patients({case: entry.patient for case, entry in self.cases.items()}, self.same_scan_as)

    @property
    def training_patients(self) -> dict[str, str]:
        return {case: patient for case, patient in self.patients.items() if self.cases[case].is_training}
