"""Apply rules to one mask."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnunet_ext.errors import UsageError
from nnunet_ext.labels import Numbering, renumbered
from nnunet_ext.postprocessing.components import find_components, redefined
from nnunet_ext.postprocessing.radiomics.features import features_or_reason
from nnunet_ext.postprocessing.rules import Rules
from nnunet_ext.storage import Record
from nnunet_ext.tasks import Task, get_task
from nnunet_ext.volumes import Volume


class Removal(NamedTuple):
    tissue: str
    components: int
    volume_mm3: float


class Changes(Record):
    removals: list[Removal]
    redefined: dict[str, str]
    """What each redefined tissue became."""
    subtype: int | None = None
    no_subtype: str | None = None
    """Why the mask has none, if the rules asked for one."""


@dataclass(frozen=True)
class Cleaned:
    mask: Volume
    changes: Changes

    @property
    def subtype(self) -> int | None:
        return self.changes.subtype


def apply_rules(mask: Volume, rules: Rules, images: Mapping[str, Volume] | None = None) -> Cleaned:
    """Clean a copy of `mask`, which is in the numbers of the rules' task.

    `images`, by sequence, are read only if `rules.needs_images`. A mask with no subtype gets the global rule.
    """
    task = get_task(rules.task)
    mask = Volume(renumbered(mask.data, Numbering.of(task), task, mask.grid.path), mask.grid)
    subtype, no_subtype = _subtype_of(mask, rules, images, task)
    limits = rules.rule_for(subtype).limits(task)

    graph, box, numbers = find_components(mask)
    removed = graph.sizes(limits.in_voxels) < np.take(limits.sizes, graph.labels)
    labels = graph.labels_without(removed, limits.leave_holes)
    voxels = np.bincount(labels, graph.voxels, task.label_count)
    becomes = redefined(voxels, limits.shares, limits.targets)
    mask.data[box] = becomes[labels][numbers]

    tissues = {number: tissue for tissue, number in task.labels.items()}
    lost = {tissue: graph.volumes_mm3[removed & (graph.labels == n)] for n, tissue in tissues.items()}
    changes = Changes(
        removals=[Removal(name, len(mm3), round(mm3.sum(), 3)) for name, mm3 in lost.items() if len(mm3)],
        redefined={name: tissues[becomes[n]] for n, name in tissues.items() if voxels[n] and becomes[n] != n},
        subtype=subtype,
        no_subtype=no_subtype,
    )
    return Cleaned(mask, changes)


def require_images(rules: Rules, images: object) -> None:
    if rules.needs_images and images is None:
        cause = "is missing, and these rules depend on the tumour's subtype"
        raise UsageError.at("--images", cause, "Give the scans that the masks were predicted from")


def _subtype_of(
    mask: Volume, rules: Rules, images: Mapping[str, Volume] | None, task: Task
) -> tuple[int | None, str | None]:
    require_images(rules, images)
    if not (rules.needs_images and rules.subtypes and images is not None):
        return None, None
    found = features_or_reason(images, mask, task, rules.subtypes.preset)
    return (None, found) if isinstance(found, str) else (rules.subtypes.assign(found), None)
