"""nnU-Net's `dataset.json`, which tells what the channels and label numbers in a folder mean."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, model_validator

from nnunet_ext.names import sequence_name
from nnunet_ext.nnunet.model_directory import parse_fold
from nnunet_ext.storage import StoredRecord, read_json, validated
from nnunet_ext.tasks import Task

IMAGE_FOLDERS = ("imagesTr", "imagesTs")
LABEL_FOLDERS = ("labelsTr", "labelsTs", "gt_segmentations")
PROBABILITY_FOLDER = "probabilities"
# nnU-Net's name for the label of voxels that were not annotated, which no loss or metric counts.
IGNORE_LABEL = "ignore"

Writer = Literal["convert", "predict", "postprocess"]


class Origin(StoredRecord):
    """Our own entry, which stock nnU-Net carries along into model and prediction folders."""

    task: str | Task
    written_by: Writer
    same_patient: list[list[str]] = []
    """Cases of one patient, where their IDs do not show it. Patients' own names stay out of shared models."""


class DatasetJson(BaseModel):
    """The keys that we read. Any others are nnU-Net's business."""

    channel_names: dict[int, str] = {}
    labels: dict[str, int | list[int]]
    regions_class_order: list[int] = []
    nnunet_ext: Origin | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_decathlon_form(cls, content: Any) -> Any:
        """The Medical Segmentation Decathlon and nnU-Net v1 list names by number, under other keys."""
        if not (
            isinstance(content, dict) and "modality" in content and isinstance(content.get("labels"), dict)
        ):
            return content
        labels = {str(name): key for key, name in content["labels"].items() if key.isdecimal()}
        return {"channel_names": content["modality"]} | content | {"labels": labels or content["labels"]}

    @property
    def sequences(self) -> list[str]:
        names = [sequence_name(name) for _, name in sorted(self.channel_names.items())]
        # nnU-Net lets channels be named after their normalisation, so that only their order tells them apart.
        return names if len(set(names)) == len(names) else [f"channel{n}" for n in range(len(names))]

    @property
    def foreground(self) -> dict[str, list[int]]:
        """The numbers of each label or region that a network predicts."""
        listed = {name: n if isinstance(n, list) else [n] for name, n in self.labels.items()}
        return {name: numbers for name, numbers in listed.items() if any(numbers) and name != IGNORE_LABEL}

    @property
    def ignore_label(self) -> int | None:
        number = self.labels.get(IGNORE_LABEL)
        return number if isinstance(number, int) else None

    @property
    def has_regions(self) -> bool:
        return any(isinstance(numbers, list) and len(numbers) > 1 for numbers in self.labels.values())


def read_dataset_json(path: Path) -> DatasetJson:
    return validated(DatasetJson, read_json(path), path, "Correct it, following nnU-Net v2's format")


def find_dataset_json(folder: Path) -> Path | None:
    """The file that describes `folder`, in the places where nnU-Net puts one."""
    folder = folder.resolve()
    places = [folder]
    if folder.name in IMAGE_FOLDERS + LABEL_FOLDERS:
        places.append(folder.parent)
    if parse_fold(folder.parent):
        places.append(folder.parent.parent)
    return next((path for place in places if (path := place / "dataset.json").is_file()), None)


def describe_task(task: Task, written_by: Writer, same_patient: Iterable[list[str]] = ()) -> dict[str, Any]:
    """The content of `dataset.json` for a folder whose files are in `task`'s order and numbering."""
    return {
        "channel_names": dict(enumerate(task.sequences)),
        "labels": {"background": 0, **task.labels},
        "file_ending": ".nii.gz",
        "nnunet_ext": Origin(
            task=task.reference, written_by=written_by, same_patient=list(same_patient)
        ).model_dump(mode="json", exclude_none=True),
    }


def writer_of(folder: Path) -> object:
    """Which of our commands filled `folder`, if any."""
    path = folder / "dataset.json"
    content = read_json(path) if path.is_file() else None
    origin = content.get("nnunet_ext") if isinstance(content, dict) else None
    return origin.get("written_by") if isinstance(origin, dict) else None
