"""What a model's outputs stand for, in the label numbers of one task."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from nnunet_ext.cases.task_detection import detect_task
from nnunet_ext.dataset_json import DatasetJson, read_dataset_json
from nnunet_ext.errors import InputError
from nnunet_ext.labels import Numbering
from nnunet_ext.settings import Settings
from nnunet_ext.storage import validated
from nnunet_ext.tasks import Task, TaskLike, builtin_tasks

Activation = Literal["softmax", "tissue sigmoids", "region sigmoids"]


def activation_of(dataset: DatasetJson, settings: Settings) -> Activation:
    if dataset.has_regions:
        return "region sigmoids"
    return "tissue sigmoids" if settings.activation == "sigmoid" else "softmax"


def probabilities_of(logits: Tensor, activation: Activation) -> Tensor:
    """One channel for each region or tissue. The background has none: it is what the tissues leave of 1."""
    if activation == "region sigmoids":
        return logits.sigmoid()
    if activation == "softmax":
        return logits.softmax(0)[1:]
    # Sigmoids may overlap. This scale makes them shares, and keeps the best one above 0.5 as the winner.
    tissues = (logits[1:] - logits[:1]).sigmoid()
    return tissues / (tissues.sum(0) + 1 - tissues.amax(0))


@dataclass(frozen=True)
class Channels:
    """The labels that each channel of a probability map covers."""

    covered: tuple[frozenset[int], ...]
    painted: tuple[int, ...]
    """The label that each channel gives a voxel. Regions paint over each other in this order."""

    @classmethod
    def of_tissues(cls, numbers: Iterable[int]) -> "Channels":
        painted = tuple(numbers)
        return cls(tuple(frozenset([number]) for number in painted), painted)

    @classmethod
    def recorded_in(cls, path: Path, task: Task) -> "Channels":
        """The outputs of a model with this `dataset.json`."""
        dataset, tissues = read_dataset_json(path), Numbering.recorded_in(path, task).tissues
        in_task = {number: task.labels[tissue] for number, tissue in sorted(tissues.items())}
        if not dataset.has_regions:
            return cls.of_tissues(in_task.values())
        order, regions = dataset.regions_class_order, dataset.foreground.values()
        if len(order) != len(regions) or not set(order) <= in_task.keys():
            cause = "has no regions_class_order with a label for each region"
            raise InputError.at(path, cause, "Use the file that training wrote")
        covered = tuple(frozenset(in_task[number] for number in region) for region in regions)
        return cls(covered, tuple(in_task[number] for number in order))

    @property
    def are_regions(self) -> bool:
        return any(len(labels) > 1 for labels in self.covered)

    @property
    def labels(self) -> frozenset[int]:
        return frozenset().union(*self.covered)

    def tumour(self, probabilities: Tensor) -> Tensor:
        """The probability of any label. Unlike `sum`, this keeps the axes' order in memory."""
        total = probabilities[0].clone()
        for channel in probabilities[1:]:
            (torch.maximum if self.are_regions else torch.add)(total, channel, out=total)
        return total

    def decode(self, probabilities: Tensor) -> Tensor:
        """Each voxel's label, as uint8."""
        labels = torch.zeros_like(probabilities[0], dtype=torch.uint8)
        # As in nnU-Net, a tie goes to the background, even if rounding has tipped the sum.
        to_beat = 0.5 if self.are_regions else self.tumour(probabilities).neg_().add_(1 + 1e-6)
        for channel, label in zip(probabilities, self.painted, strict=True):
            labels.masked_fill_(channel > to_beat, label)
            if isinstance(to_beat, Tensor):
                torch.maximum(to_beat, channel, out=to_beat)
        return labels

    def encode(self, labels: Tensor) -> Tensor:
        """The probabilities of a model that is sure of `labels`."""
        inside = [torch.isin(labels, labels.new_tensor(sorted(covered))) for covered in self.covered]
        return torch.stack(inside).float()

    def sources_in(self, other: "Channels") -> list[list[int]]:
        """For each of our channels, those of `other` that add up to it. A list is empty if none do."""
        if other.are_regions:
            return [[i for i, region in enumerate(other.covered) if region == own] for own in self.covered]
        return [[i for i, tissue in enumerate(other.covered) if tissue <= own] for own in self.covered]

    def names(self, task: Task) -> list[str]:
        known = {frozenset(task.numbers(region)): region for region in task.all_regions}
        return [known[covered] for covered in self.covered]

    def description(self, task: Task) -> dict[str, Any]:
        """The keys of a `dataset.json` that `recorded_in` reads back as these channels."""
        labels = dict(zip(self.names(task), map(sorted, self.covered), strict=True))
        return {"labels": {"background": 0, **labels}, "regions_class_order": list(self.painted)}


def task_of_models(descriptions: Sequence[Path], asked: TaskLike | None) -> Task:
    """The task that these `dataset.json` files record, or else one with the first one's labels."""
    first = descriptions[0]
    return detect_task(
        first,
        override=asked,
        dataset_json_paths=descriptions,
        get_default=lambda: next(iter(tasks_with_labels_of(first)), None) or _task_described_by(first),
    )


def tasks_with_labels_of(path: Path) -> list[Task]:
    """The current BraTS editions whose tissues are just those of a `dataset.json`."""
    fitting = []
    for task in builtin_tasks().values():
        with suppress(InputError):
            tissues = set(Numbering.recorded_in(path, task).tissues.values())
            if tissues == task.labels.keys() and not task.converts_to:
                fitting.append(task)
    return fitting


def _task_described_by(path: Path) -> Task:
    dataset = read_dataset_json(path)
    content: dict[str, Any] = {"name": "own", "sequences": dataset.sequences}
    if dataset.has_regions:
        content["labels"] = {f"label {n}": n for numbers in dataset.foreground.values() for n in numbers}
        content["regions"] = {
            name: [f"label {n}" for n in numbers] for name, numbers in dataset.foreground.items()
        }
    else:
        content["labels"] = {name: numbers[0] for name, numbers in dataset.foreground.items()}
    return validated(Task, content, path, "Give each of its channels and labels a name of its own")
