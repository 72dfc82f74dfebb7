"""`check`: every problem in a cohort, in one pass. Conversion looks at its cases in the same way."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from nnunet_ext.batch import for_each_case
from nnunet_ext.cases import Case, CaseFile
from nnunet_ext.cases.loading import load_case
from nnunet_ext.cases.path_table import write_path_table
from nnunet_ext.cohorts import Sources, discover_cohort
from nnunet_ext.dataset_conversion.duplicate_detection import fingerprinted_sequence
from nnunet_ext.dataset_conversion.extent import SEQUENCE, Extent
from nnunet_ext.dataset_conversion.leakage import ScanContent, repeated_scans
from nnunet_ext.dataset_conversion.sources import SourceCase, identify
from nnunet_ext.dataset_conversion.stand_ins import identify_or_stand_in
from nnunet_ext.errors import Problem, UsageError, listing
from nnunet_ext.folds import FOLD_COUNT, cases_by_patient, merged_patients
from nnunet_ext.morphology import bounding_box
from nnunet_ext.storage import PathLike
from nnunet_ext.tasks import Task, TaskLike, get_task, known_patient
from nnunet_ext.volumes import Volume


@dataclass(frozen=True)
class CaseFacts:
    """The little that is kept of a case once its voxels are let go."""

    content: ScanContent
    tissues: frozenset[str] | None
    """None without a mask."""

    @classmethod
    def of(cls, image: Volume, mask: Volume | None, task: Task, *, with_keypoints: bool = False) -> Self:
        content = ScanContent.from_image(image, with_keypoints=with_keypoints)
        if mask is None:
            return cls(content, None)
        tumour = mask.data[bounding_box(mask.data)]
        tissues = frozenset(tissue for tissue, number in task.labels.items() if np.any(tumour == number))
        return cls(content, tissues)


@dataclass(frozen=True)
class Inspection:
    tasks: dict[str, int]
    """How many cases follow each task."""
    sound_cases: list[str]
    labelled_cases: list[str]
    patients: int
    extent: Extent | None
    problems: list[Problem]
    """What keeps a case from being converted."""
    warnings: list[Problem]
    cases: list[Case]
    """All cases, with the type and sequence of each file."""
    patient_by_case: dict[str, str]
    ignored_files: list[CaseFile]


def check(
    sources: Sources,
    *,
    task: TaskLike | None = None,
    source_task: TaskLike | None = None,
    automatic_masks: bool = False,
    resample: bool = False,
    table: PathLike | None = None,
) -> Inspection:
    """Read every case as `convert` would with the same options.

    Where `convert` would ask for a task, a warning says what cannot be checked without one. `table` is a new
    CSV file for the cases' IDs, patients and paths, which is itself a valid source.
    """
    if table and (Path(table).suffix.lower() != ".csv" or Path(table).exists()):
        raise UsageError.at(Path(table), "exists, or does not end in .csv", "Give --table a new CSV file")
    asked, forced = (get_task(name) if name else None for name in (task, source_task))
    cohort = discover_cohort(sources, forced or asked, automatic_masks=automatic_masks)
    cases = cohort.cases
    found, unchecked = (
        (identify(cases, asked, forced), []) if asked or forced else identify_or_stand_in(cases)
    )

    extents: list[Extent] = []

    def inspect(source: SourceCase) -> CaseFacts:
        checked = load_case(source.case, source.task, source.numbering, resample=resample)
        if SEQUENCE in checked.images and (extent := Extent.of(checked.images[SEQUENCE], checked.mask)):
            extents.append(extent)
        return CaseFacts.of(checked.images[fingerprinted_sequence(source.task)], checked.mask, source.task)

    facts, problems = for_each_case(inspect, found, "Checking")
    repeats = repeated_scans({case: known.content.fingerprint for case, known in facts.items()})
    patients = merged_patients({case: source.patient for case, source in found.items()}, repeats)
    if table:
        write_path_table(Path(table), cases, patients, cohort.ignored_files)
    return Inspection(
        tasks=dict(Counter(source.task.name for source in found.values())),
        sound_cases=list(facts),
        labelled_cases=[case for case, known in facts.items() if known.tissues is not None],
        patients=len({patients[case] for case in facts}),
        extent=Extent.of_cohort(extents),
        problems=problems,
        warnings=[*cohort_warnings(found, facts, repeats), *unchecked],
        cases=cases,
        patient_by_case=patients,
        ignored_files=cohort.ignored_files,
    )


def cohort_warnings(
    found: Mapping[str, SourceCase], facts: Mapping[str, CaseFacts], repeats: Mapping[str, str]
) -> Iterator[Problem]:
    """What no single case shows."""
    for case, first in repeats.items():
        remedy = "Both count as one patient. Remove one, if it is a copy"
        yield Problem(found[case].case.folder, f"is the same scan as {first}", remedy, case)

    seen: dict[str, set[str]] = defaultdict(set)
    for case, known in facts.items():
        if known.tissues is not None:
            seen[found[case].task.name] |= known.tissues
    tasks = {source.task.name: source.task for source in found.values()}
    for name, tissues in seen.items():
        if absent := [f"{tissue} ({n})" for tissue, n in tasks[name].labels.items() if tissue not in tissues]:
            yield Problem(name, f"no mask holds {listing(absent)}", "Check that the masks follow this task")

    patients = merged_patients({case: found[case].patient for case in facts}, repeats)
    trained_on = {patients[case] for case, known in facts.items() if known.tissues is not None}
    for case, known in facts.items():
        if known.tissues is None and patients[case] in trained_on:
            cause = "has no mask, but its patient is in a labelled case"
            yield Problem(found[case].case.folder, cause, "Do not count it as an independent test", case)

    for group in cases_by_patient(patients):
        if len(group) >= max(FOLD_COUNT, len(patients) / FOLD_COUNT) and found[group[0]].case.stated_patient:
            cause = f"are {len(group)} cases of the one patient {patients[group[0]]}, and share a fold"
            remedy = "If that is a site or a cohort, give its directory as a source, or edit `check --table`"
            yield Problem(listing(group, 3), cause, remedy)

    unknown = [
        c
        for c in facts
        if found[c].patient == c.upper()
        and c not in repeats
        and not (found[c].case.stated_patient or known_patient(c, found[c].task))
    ]
    if len(unknown) > 1:
        remedy = "If some share a patient, say so with a CSV's patient column or a task's case_ids"
        yield Problem(listing(unknown, 3), "each is taken to be another patient", remedy)
