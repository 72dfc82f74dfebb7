"""What `check` goes by, where neither the user nor the files tell a case's task."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from nnunet_ext.batch import for_each_case
from nnunet_ext.cases import Case
from nnunet_ext.dataset_conversion.sources import SourceCase, by_data_set, identify, label_numbers
from nnunet_ext.errors import Problem, UsageError, listing
from nnunet_ext.labels import Numbering
from nnunet_ext.tasks import Task

_TISSUE = "tumour"


def identify_or_stand_in(cases: Sequence[Case]) -> tuple[dict[str, SourceCase], list[Problem]]:
    """As `identify`, but cases of no clear task get a stand-in. The warnings say what that cannot show."""
    sources: dict[str, SourceCase] = {}
    warnings = []
    for group in by_data_set(cases, None).values():
        try:
            sources |= identify(group, None, None)
        except UsageError as error:
            task = Task(name="unknown-task", sequences=_usual_sequences(cases), labels={_TISSUE: 1})
            numbers = _numbers_in_masks(group)
            numbering = Numbering(
                "this cohort", dict.fromkeys(numbers or [1], _TISSUE), segment_tissue=_TISSUE
            )
            sources |= {case.id: SourceCase(case, task, numbering) for case in group}
            unchecked = f"whether {listing(task.sequences)} are all the sequences needed"
            if numbers:
                unchecked += f", nor what the labels {listing(numbers)} mean"
            warnings += [
                replace(p, cause=f"{p.cause}. So it is not checked {unchecked}") for p in error.problems
            ]
    return {case.id: sources[case.id] for case in cases}, warnings


def _usual_sequences(cases: Sequence[Case]) -> tuple[str, ...]:
    """Those at least half as common as the commonest, so that one extra scan faults no other case."""
    counts = Counter(name for case in cases for name in {n for file in case.files for n in file.sequences})
    usual = sorted(name for name, count in counts.items() if 2 * count >= max(counts.values()))
    return tuple(usual[:10]) or ("t1c",)


def _numbers_in_masks(cases: Sequence[Case]) -> list[int]:
    masks = {str(file.path): file.path for case in cases for file in case.files if file.kind != "image"}
    found, _ = for_each_case(label_numbers, masks, "Reading labels")
    return sorted(set().union(*found.values()))
