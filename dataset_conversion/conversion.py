"""Write cohorts as one nnU-Net raw data set, with folds grouped by patient."""

import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.batch import for_each_case
from nnunet_ext.cases.loading import load_case
from nnunet_ext.cohorts import Sources, as_list, find_cases
from nnunet_ext.dataset_conversion.duplicate_detection import fingerprinted_sequence
from nnunet_ext.dataset_conversion.inspection import CaseFacts, cohort_warnings
from nnunet_ext.dataset_conversion.leakage import Overlap, repeated_scans
from nnunet_ext.dataset_conversion.manifest import CaseEntry, Manifest
from nnunet_ext.dataset_conversion.raw_dataset import RawDataset
from nnunet_ext.dataset_conversion.sources import SourceCase, identify, merged_task
from nnunet_ext.errors import InputError, Problem, listing
from nnunet_ext.folds import merged_patients
from nnunet_ext.io.atomic import reserve_temporary_path, sync_path
from nnunet_ext.labels import add_ignore_label
from nnunet_ext.storage import PathLike
from nnunet_ext.tasks import Task, TaskLike, get_task
from nnunet_ext.volumes import encode_volume, read_volume
from nnunet_ext.workspace import Workspace


@dataclass(frozen=True)
class Conversion:
    folder: Path
    task: Task
    training_cases: list[str]
    test_cases: list[str]
    left_out: dict[str, str]
    """Sound cases that would leak, each with the reason."""
    problems: list[Problem]
    warnings: list[Problem]


def convert(
    sources: Sources,
    dataset_id: int,
    *,
    task: TaskLike | None = None,
    source_task: TaskLike | None = None,
    regions: bool = False,
    exclude_overlap: PathLike | int | Sequence[PathLike | int] = (),
    automatic_masks: bool = False,
    resample: bool = False,
    workdir: PathLike | None = None,
) -> Conversion:
    """Merge the cases in `sources` by the meaning of their labels. Cases without a mask go to `imagesTs`.

    A bad case is left out and reported in `problems`. A second run converts only new and changed cases.
    """
    workspace = Workspace.locate(workdir)
    asked, forced = (get_task(name) if name else None for name in (task, source_task))
    found = identify(find_cases(sources, forced or asked, automatic_masks=automatic_masks), asked, forced)
    with workspace.lock_dataset(dataset_id), ExitStack() as stack:
        dataset = RawDataset(workspace, dataset_id, merged_task(found.values(), asked), regions=regions)
        patients = {case: source.patient for case, source in found.items()}
        overlap = Overlap.read(as_list(exclude_overlap), patients, dataset.task, workspace)
        wanted = {case: source for case, source in found.items() if case not in overlap.named}
        dataset.require_keeping(wanted)
        staging = stack.enter_context(reserve_temporary_path(dataset.folder))
        entries, facts, problems = _stage_cases(wanted, dataset, staging, resample, bool(overlap.scans))
        left_out = overlap.named | overlap.by_content({c: f.content for c, f in facts.items()}, patients)
        # Training cases come first, so that a test case is the one that is found to repeat another.
        kept = sorted(facts.keys() - left_out.keys(), key=lambda case: (not entries[case].is_training, case))
        repeats = repeated_scans({case: facts[case].content.fingerprint for case in kept})
        left_out |= _leaking_test_cases({case: entries[case] for case in kept}, repeats)
        for case in left_out.keys() & entries.keys():
            del facts[case]
            for path in entries.pop(case).outputs(case):
                (staging / path).unlink(missing_ok=True)
        if not entries:
            reasons = (f"{case} ({reason})" for case, reason in left_out.items())
            cause = f"leaves no independent case: {listing(reasons, 1)}"
            raise InputError(*problems or [Problem("--exclude-overlap", cause, "Test on another cohort")])

        repeats = {case: first for case, first in repeats.items() if {case, first} <= entries.keys()}
        manifest = Manifest(
            task=dataset.task.reference,
            regions=regions,
            cases=dict(sorted(entries.items())),
            same_scan_as=repeats,
            left_out=left_out,
        )
        dataset.publish(staging, manifest)
    training = list(manifest.training_cases)
    test, warnings = sorted(entries.keys() - training), list(cohort_warnings(found, facts, repeats))
    if all(file.kind == "image" for source in found.values() for file in source.case.files):
        remedy = "Name any masks as in CASE-seg.nii.gz, or give their ending in your own task"
        warnings.append(Problem(listing(as_list(sources)), "has no mask to train on", remedy))
    return Conversion(dataset.folder, dataset.task, training, test, left_out, problems, warnings)


def _leaking_test_cases(entries: Mapping[str, CaseEntry], repeats: Mapping[str, str]) -> dict[str, str]:
    """A copy of a training scan, or a labelled scan of a training patient, must not pass for a test."""
    patients = merged_patients({case: entry.patient for case, entry in entries.items()}, repeats)
    trained_on = {patients[case]: case for case, entry in entries.items() if entry.is_training}
    reasons = {}
    for case, entry in entries.items():
        if not entry.is_training and case in repeats and entries[repeats[case]].is_training:
            reasons[case] = f"it is the same scan as the training case {repeats[case]}"
        elif entry.held_out and patients[case] in trained_on:
            reasons[case] = f"its patient is that of the training case {trained_on[patients[case]]}"
    return reasons


def _stage_cases(
    sources: Mapping[str, SourceCase],
    dataset: RawDataset,
    staging: Path,
    resample: bool,
    with_keypoints: bool,
) -> tuple[dict[str, CaseEntry], dict[str, CaseFacts], list[Problem]]:
    """Write the new and changed cases. One that has gone bad since an earlier run stays as it was."""
    task = dataset.task

    def stage(source: SourceCase) -> tuple[CaseEntry, CaseFacts]:
        with suppress(InputError, OSError):  # reading the case reports these, with all its other faults
            if dataset.has(source.case.id, dataset.entry_for(source)):
                return recall(source.case.id)
        entry, facts = _write_case(source, dataset, staging, resample, with_keypoints)
        flushes.extend(flusher.submit(sync_path, staging / path) for path in entry.outputs(source.case.id))
        return entry, facts

    def recall(case: str) -> tuple[CaseEntry, CaseFacts]:
        entry = dataset.earlier.cases[case]
        paths = [dataset.folder / path for path in entry.outputs(case)]
        image = read_volume(paths[task.sequences.index(fingerprinted_sequence(task))])
        mask = read_volume(paths[-1]) if entry.mask else None
        return entry, CaseFacts.of(image, mask, task, with_keypoints=with_keypoints)

    # Flushing overlaps with converting the next cases, so that publishing does not wait for the disk.
    flushes: list[Future[None]] = []
    with ThreadPoolExecutor(1) as flusher:
        outcomes, problems = for_each_case(stage, sources, "Converting")
    for flush in flushes:
        flush.result()
    outcomes |= {case: recall(case) for case in dataset.earlier.cases if case not in outcomes}
    entries = {case: entry for case, (entry, _) in outcomes.items()}
    return entries, {case: facts for case, (_, facts) in outcomes.items()}, problems


def _write_case(
    source: SourceCase, dataset: RawDataset, staging: Path, resample: bool, with_keypoints: bool
) -> tuple[CaseEntry, CaseFacts]:
    task = dataset.task
    checked = load_case(source.case, add_ignore_label(task), source.numbering, resample=resample)
    entry = dataset.entry_for(source)
    paths = [staging / path for path in entry.outputs(source.case.id)]
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    for (sequence, image), path in zip(checked.images.items(), paths, strict=False):
        # A copy, unlike a link, cannot carry a later edit from one side to the other.
        if sequence in checked.unchanged_files:
            shutil.copyfile(checked.unchanged_files[sequence], path)
        else:
            path.write_bytes(encode_volume(image))
    if checked.mask:
        paths[-1].parent.mkdir(exist_ok=True)
        paths[-1].write_bytes(encode_volume(checked.mask))
    image = checked.images[fingerprinted_sequence(task)]
    return entry, CaseFacts.of(image, checked.mask, task, with_keypoints=with_keypoints)
