"""Which task each case follows, and which task they merge into."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from nnunet_ext.cases import Case
from nnunet_ext.cases.task_detection import detect_task
from nnunet_ext.dataset_json import find_dataset_json
from nnunet_ext.errors import InputError, UsageError, listing
from nnunet_ext.labels import LABEL_TOLERANCE, Numbering, require_same_numbers
from nnunet_ext.tasks import Task, get_task, patient_of, tasks_naming
from nnunet_ext.volumes import read_segments, read_volume

# What the cases of one data set share: a `dataset.json`, and the tasks that their IDs fit.
_Marks = tuple[Path | None, tuple[str, ...]]


@dataclass(frozen=True)
class SourceCase:
    case: Case
    task: Task
    numbering: Numbering

    @property
    def patient(self) -> str:
        return self.case.stated_patient or patient_of(self.case.id, self.task)


def identify(cases: Sequence[Case], asked: Task | None, forced: Task | None) -> dict[str, SourceCase]:
    """Detect each case's task. `forced` overrides all evidence, and `asked` applies where there is none."""
    if forced:
        return {case.id: SourceCase(case, forced, Numbering.of(forced)) for case in cases}
    own = asked if asked and asked.reference is asked else None
    groups = by_data_set(cases, own)
    sources: dict[str, SourceCase] = {}
    # Cases without any evidence come last, so that the other cases' task is known.
    for (record, names), group in sorted(groups.items(), key=lambda item: not any(item[0])):
        task = detect_task(
            group[0].folder,
            dataset_json_paths=[record],
            case_ids=[] if own and not names else [group[0].id],
            select_edition=partial(_select_edition, asked=asked, cases=group),
            get_default=partial(_get_default_task, asked, group, sources.values()),
        )
        numbering = Numbering.recorded_in(record, task) if record else Numbering.of(task)
        sources |= {case.id: SourceCase(case, task, numbering) for case in group}
    if own and all(record is None and names for record, names in groups):
        for source in sources.values():
            require_same_numbers(own, source.task, source.case.folder)
    return {case.id: sources[case.id] for case in cases}


def by_data_set(cases: Iterable[Case], own: Task | None) -> dict[_Marks, list[Case]]:
    """The cases that are decided together. An ID that fits the user's `own` task names no built-in one."""
    record_in, groups = cache(find_dataset_json), defaultdict(list)
    for case in cases:
        folder = next((file.path.parent for file in case.files if file.kind != "image"), case.folder)
        named = [] if own and own.patient(case.id) else tasks_naming(case.id)
        groups[record_in(folder), tuple(task.name for task in named)].append(case)
    return groups


def label_numbers(mask: Path) -> set[int]:
    """The values that could be labels. Reading the case reports any others, and a damaged file."""
    with suppress(InputError):
        if read_segments(mask):  # their values are not label numbers
            return set()
        voxels = read_volume(mask).data.ravel("K")
        values = np.unique(voxels[voxels != 0])
        values = values[(values > 0.5) & (values < 255.5)]
        return set(map(int, values[np.abs(values - values.round()) <= LABEL_TOLERANCE].round()))
    return set()


def _get_default_task(asked: Task | None, cases: Sequence[Case], others: Iterable[SourceCase]) -> Task | None:
    """Return `asked`, or else a task of `others` for which all `cases` are incomplete.

    An unrelated file in a download, such as `atlas_t1`, then fails alone and needs no `--task`.
    """
    tasks = {source.task.name: source.task for source in others}.values()
    return asked or next((t for t in tasks if not any(c.sequences >= set(t.sequences) for c in cases)), None)


def _select_edition(named: list[Task], asked: Task | None, cases: Sequence[Case]) -> Task:
    first = cases[0]
    # Editions share their IDs, and each folder of cases may be from another.
    masks_by_cohort = defaultdict(list)
    for case in cases:
        cohort = case.folder.parent if case.folder.name.casefold() == case.id.casefold() else case.folder
        for file in case.files:
            if file.kind != "image":
                masks_by_cohort[cohort].append(file.path)
    if asked and asked in named and len(masks_by_cohort) < 2:
        return asked
    verdicts = {cohort: _fitting_editions(named, masks) for cohort, masks in masks_by_cohort.items()}
    fitting = next(iter(verdicts.values()), named)
    editions = " or ".join(task.name for task in named)
    if any(verdict != fitting for verdict in verdicts.values()):
        remedy = "Convert each alone. If all are of one edition, name it as --source-task"
        raise UsageError.at(listing(verdicts), f"seem to differ in being {editions}", remedy)
    if asked and asked in fitting:
        return asked
    if _differ_in_labels(fitting):
        remedy = "Name one as --task. To merge it, convert it alone first"
        raise UsageError.at(first.folder, f"could be {editions}, whose labels mean different things", remedy)
    return fitting[0]


def _fitting_editions(editions: list[Task], masks: Iterable[Path]) -> list[Task]:
    """Only a number that an edition lacks rules it out."""
    for path in masks:
        if not _differ_in_labels(editions):
            break
        numbers = label_numbers(path)
        editions = [task for task in editions if numbers <= set(task.labels.values())] or editions
    return editions


def _differ_in_labels(tasks: list[Task]) -> bool:
    return any(task.labels != tasks[0].labels for task in tasks)


def merged_task(sources: Iterable[SourceCase], asked: Task | None) -> Task:
    """The current edition of the task asked for, or else of the one with the most cases."""
    every = [source.task for source in sources]
    tasks = {task.name: task for task in every}
    target = asked or tasks[Counter(task.name for task in every).most_common(1)[0][0]]
    target = get_task(target.converts_to or target)
    for task in tasks.values():
        if lacking := [tissue for tissue in task.labels if tissue not in target.labels]:
            cause = f"labels {listing(lacking)}, for which {target.name} has no label"
            raise UsageError.at(
                task.name, cause, "Convert them apart, or pass a --task that has every tissue"
            )
        if lacking := [sequence for sequence in target.sequences if sequence not in task.sequences]:
            cause = f"has no {listing(lacking)}, which {target.name} needs"
            raise UsageError.at(task.name, cause, "Convert them apart, or pass a --task with fewer sequences")
    # nnU-Net takes no gaps between label numbers, which a user's own task may have.
    ascending = sorted(target.labels, key=target.labels.__getitem__)
    return target.model_copy(update={"labels": {tissue: n for n, tissue in enumerate(ascending, start=1)}})
