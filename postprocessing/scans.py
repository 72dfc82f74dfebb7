"""The scans behind predicted masks."""

from pathlib import Path

from nnunet_ext.cases import Case
from nnunet_ext.cases.loading import load_case
from nnunet_ext.cohorts import Sources, as_list, find_cases
from nnunet_ext.errors import InputError, listing
from nnunet_ext.masks import MaskFile
from nnunet_ext.pairing import pair_with_cases
from nnunet_ext.tasks import Task
from nnunet_ext.volumes import Volume


class Scans:
    def __init__(self, sources: Sources, masks: dict[str, MaskFile], task: Task) -> None:
        self._where, self._task = listing(as_list(sources)), task
        cases = {case.id: case for case in find_cases(sources, task)}
        paired, _ = pair_with_cases(masks, cases)
        if masks and not paired:
            cause = f"has {listing(cases, 2)}, but the masks are of {listing(masks, 2)}"
            raise InputError.at(self._where, cause, "Give the scans that the masks were predicted from")
        self._case_of = {path: cases[case] for case, mask in paired.items() for path in mask.paths}

    def paths(self, mask: MaskFile) -> list[Path]:
        return [self._case(mask).image(sequence).path for sequence in self._task.sequences]

    def read(self, mask: MaskFile) -> dict[str, Volume]:
        return load_case(self._case(mask), self._task, normalize=False).images

    def _case(self, mask: MaskFile) -> Case:
        if mask.paths[0] not in self._case_of:
            raise InputError.at(self._where, "has no scans of this case", "Add them")
        return self._case_of[mask.paths[0]]
