"""Label numbers, which exist only in files, and their translation by meaning."""

import itertools
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.dataset_json import IGNORE_LABEL, read_dataset_json
from nnunet_ext.errors import InputError, UsageError, listing
from nnunet_ext.names import region_name
from nnunet_ext.segments import read_segmentation
from nnunet_ext.tasks import Task, builtin_tasks
from nnunet_ext.volumes import Volume, read_segments, read_volume

log = logging.getLogger(__name__)

# Labels saved as floats or with a scale factor may miss a whole number by this much.
LABEL_TOLERANCE = 0.01
# More kinds of wrong value than this are no slip in numbering.
_MOST_STRAYS = 20
# As in `1_WT`, which keeps a data set's regions in order.
_ORDER_PREFIX = re.compile(r"^\d+_")


@dataclass(frozen=True)
class Numbering:
    """The tissue behind each number in a mask. `source` says how we know: a task or a `dataset.json`."""

    source: str
    tissues: Mapping[int, str]
    ignore_label: int | None = None
    segment_tissue: str | None = None
    """The tissue of every named segment, where no task tells what their names mean."""

    @property
    def names(self) -> dict[int, str]:
        """The tissues, and the ignore label if there is one."""
        return {**self.tissues, **({self.ignore_label: IGNORE_LABEL} if self.ignore_label else {})}

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls(task.name, {number: tissue for tissue, number in task.labels.items()})

    @classmethod
    def recorded_in(cls, path: Path, task: Task) -> Self:
        """Read a `dataset.json` that lists labels or regions, under any of their usual names."""
        regions = {region_name(name): tissues for name, tissues in task.all_regions.items()}
        dataset = read_dataset_json(path)
        entries = {_ORDER_PREFIX.sub("", name): numbers for name, numbers in dataset.foreground.items()}
        if unknown := [name for name in entries if region_name(name) not in regions]:
            remedy = f"Pass the right --task, or name its labels after {listing(task.all_regions)}"
            raise InputError.at(path, f"has labels that {task.name} lacks: {listing(unknown)}", remedy)

        # A number stands for the one tissue that is inside and outside just the same regions as it is.
        tissues = {}
        for number in sorted({number for numbers in entries.values() for number in numbers}):
            fitting = [
                tissue
                for tissue in task.labels
                if all(
                    (number in numbers) == (tissue in regions[region_name(name)])
                    for name, numbers in entries.items()
                )
            ]
            if len(fitting) != 1:
                cause = f"does not tell which tissue of {task.name} its label {number} is"
                raise InputError.at(path, cause, "Pass the task that the model was trained for")
            tissues[number] = fitting[0]
        return cls(str(path), tissues, dataset.ignore_label)

    def __str__(self) -> str:
        return f"{self.source} ({listing(f'{number} {name}' for number, name in self.names.items())})"


def require_same_numbers(own: Task, named: Task, where: Path) -> None:
    """A user's task may describe files with a built-in task's names, or be what they should be mapped to."""
    if named.labels != own.labels:
        cause = f"is named like {named.name}, whose labels are not those of {own.name}"
        raise UsageError.at(where, cause, "Say which its masks follow with --source-task")


def add_ignore_label(task: Task) -> Task:
    """Return `task` with the ignore label at its first free number, so that `read_mask` keeps it."""
    number = next(number for number in itertools.count(1) if number not in task.labels.values())
    return task.model_copy(
        update={"labels": task.labels | {IGNORE_LABEL: task.labels.get(IGNORE_LABEL, number)}}
    )


def read_mask(path: Path, numbering: Numbering, task: Task) -> Volume:
    """Read a mask that was saved in `numbering`, as uint8 in the numbers of `task`.

    The ignore label becomes background unless `task` has one. Named segments overrule `numbering`.
    """
    if segments := read_segments(path):
        renamed = [segment._replace(name=numbering.segment_tissue or segment.name) for segment in segments]
        return read_segmentation(path, renamed, task)
    volume = read_volume(path)
    return Volume(renumbered(volume.data, numbering, task, path), volume.grid)


def renumbered(data: NDArray[Any], numbering: Numbering, task: Task, where: Path | str) -> NDArray[np.uint8]:
    """`where` names the mask in errors."""
    order: Literal["C", "F"] = "F" if data.flags.f_contiguous else "C"
    flat = data.ravel(order)
    # Tumours fill about 1% of a scan, so everything below works on those voxels alone.
    positions = np.flatnonzero(flat != 0)
    values = flat[positions]
    mask = np.zeros(flat.shape, np.uint8)
    known = _near(values, 0)
    for number, tissue in numbering.names.items():
        chosen = _near(values, number)
        known |= chosen
        if tissue in task.labels:
            mask[positions[chosen]] = task.labels[tissue]
        elif tissue != IGNORE_LABEL and chosen.any():
            cause = f"holds {tissue} (label {number} of {numbering.source}), which {task.name} lacks"
            raise InputError.at(where, cause, f"Pass --task {numbering.source}")
    if not known.all():
        raise _unknown_labels(where, numbering, values, values[~known])
    if values.dtype.kind == "f" and (values != values.round()).any():
        log.info("%s: labels within %g of a whole number are rounded.", where, LABEL_TOLERANCE)
    return mask.reshape(data.shape, order=order)


def _near(values: NDArray[Any], number: int) -> NDArray[np.bool_]:
    exact = values.dtype.kind != "f"
    return np.asarray(values == number if exact else np.abs(values - number) <= LABEL_TOLERANCE)


def _unknown_labels(
    where: Path | str, numbering: Numbering, values: NDArray[Any], strays: NDArray[Any]
) -> InputError:
    numbers, counts = np.unique(strays, return_counts=True)
    if len(numbers) > _MOST_STRAYS:
        cause = f"holds {len(numbers):,} different values that are not labels of {numbering}"
        remedy = "Check that it is a mask. If it was resampled, do that again by nearest neighbour"
        return InputError.at(where, cause, remedy)
    shown = listing(f"{n:g} ({count:,} voxels)" for n, count in zip(numbers, counts, strict=True))
    remedy = _suggest_numbering(numbering, np.unique(values).tolist())
    return InputError.at(where, f"holds {shown}, outside the labels of {numbering}", remedy)


def _suggest_numbering(numbering: Numbering, present: list[Any]) -> str:
    """Name a built-in task that has all `present` numbers, and each one whose meaning it would change."""
    candidates = [Numbering.of(task) for task in builtin_tasks().values()]
    candidates = [other for other in candidates if set(present) <= other.tissues.keys()]
    if not candidates:
        return "Correct the mask"
    likely, current = min(candidates, key=lambda other: len(other.tissues)), numbering.names
    changes = [
        f"{number} as {tissue}" + (f" instead of {current[number]}" if number in current else "")
        for number, tissue in likely.tissues.items()
        if number in present and current.get(number) != tissue
    ]
    return (
        f"It looks like {likely}, which would read {listing(changes)}. "
        "Only if that is what was drawn, say so with --source-task or --task. Otherwise correct the mask"
    )
