"""Folds, and a held-out test set, that each have their share of every tumour subtype."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.batch import for_each_case
from nnunet_ext.dataset_conversion.duplicate_detection import Fingerprint, fingerprint, fingerprinted_sequence
from nnunet_ext.dataset_conversion.labelled_cases import LabelledCases
from nnunet_ext.dataset_conversion.leakage import repeated_scans
from nnunet_ext.dataset_conversion.split_record import SPLIT_RECORD, SplitRecord
from nnunet_ext.errors import InputError, Problem, UsageError, listing
from nnunet_ext.folds import held_out_cases, patient_folds, warn_of_few_folds
from nnunet_ext.io.atomic import remove_temporary_paths
from nnunet_ext.postprocessing.radiomics.features import Features, features_or_reason
from nnunet_ext.postprocessing.subtypes import Preset, Subtypes, fit_subtypes, require_preset
from nnunet_ext.storage import PathLike, write_json
from nnunet_ext.tasks import TaskLike, get_task
from nnunet_ext.workspace import Workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    folder: Path
    folds: list[list[str]]
    """Each fold's validation cases."""
    test_cases: list[str]
    """Every case in `labelsTs`."""
    subtypes: dict[str, int | None]
    """For every labelled case."""
    no_subtype: dict[str, str]
    """Why each case without one has none."""
    fitted: Subtypes | None
    problems: list[Problem]


def split(
    dataset: int | str,
    *,
    test_fraction: float = 0.0,
    preset: Preset = "default",
    task: TaskLike | None = None,
    workdir: PathLike | None = None,
) -> Split:
    """Fit subtypes to a data set's own masks, and deal its patients into folds that stock nnU-Net uses.

    Patients move to `imagesTs` and `labelsTs` until those hold `test_fraction` of the labelled cases, and
    never move back. A case that cannot be read is dealt without a subtype, and reported in `problems`.
    """
    if not 0 <= test_fraction < 1:
        raise UsageError.at("--test-fraction", f"{test_fraction:g} is out of range", "Give 0.2 for a fifth")
    require_preset(preset)
    workspace = Workspace.locate(workdir)
    with workspace.lock_dataset(dataset):
        cases = LabelledCases(workspace, dataset, get_task(task) if task else None)
        remove_temporary_paths(cases.folder)
        return _split_cases(cases, test_fraction, preset)


def _split_cases(cases: LabelledCases, test_fraction: float, preset: Preset) -> Split:
    earlier = SplitRecord.find(cases.folder)
    if earlier is None:
        cases.require_no_runs()
    held_out = cases.held_out | {
        case for case in (earlier.test_cases if earlier else []) if case in cases.cases
    }
    digest = cases.digest(float(test_fraction), preset)
    problems: list[Problem] = []
    if earlier and earlier.made_from == digest and held_out == set(earlier.test_cases):
        record = earlier
    else:
        record, problems = _choose(cases, held_out, test_fraction, preset, digest)

    cases.require_changeable(record.folds, record.test_cases)
    if record != earlier:
        write_json(cases.folder / SPLIT_RECORD, record)
    cases.rearrange(record.folds, record.test_cases)
    warn_of_few_folds(len(record.folds))
    if cases.is_planned and set(record.test_cases) - cases.held_out:
        log.warning("nnU-Net's plans saw the test cases' sizes. Plan again with --clean to rule that out.")
    subtypes = {case: record.subtypes.get(case) for case in cases.cases}
    return Split(
        cases.folder, record.folds, record.test_cases, subtypes, record.no_subtype, record.fitted, problems
    )


def _choose(
    cases: LabelledCases, held_out: Collection[str], test_fraction: float, preset: Preset, digest: str
) -> tuple[SplitRecord, list[Problem]]:
    def measure(case: str) -> tuple[Features | str, Fingerprint]:
        images, mask = cases.read(case)
        features = features_or_reason(images, mask, cases.task, preset)
        return features, fingerprint(images[fingerprinted_sequence(cases.task)].data)

    outcomes, problems = for_each_case(measure, {case: case for case in cases.cases}, "Measuring")
    if not outcomes:
        raise InputError(*problems)
    features = {case: found for case, (found, _) in outcomes.items() if isinstance(found, dict)}
    fitted = fit_subtypes(features, preset)
    subtypes = {case: fitted.assign(found) for case, found in features.items()} if fitted else {}
    reasons = dict.fromkeys(cases.cases, "unreadable") | {
        case: found if isinstance(found, str) else "too few or too alike to group"
        for case, (found, _) in outcomes.items()
    }

    if repeats := repeated_scans({case: scan for case, (_, scan) in outcomes.items()}):
        log.warning("Kept together, as one scan: %s", listing(map(" and ".join, repeats.items()), 3))
    patients = cases.patients(repeats)
    test_patients = {patients[case] for case in held_out}
    if leaking := [c for c in cases.cases if patients[c] in test_patients and c not in held_out]:
        log.warning("Held out too, as scans of a test patient: %s", listing(leaking, 3))
    test_cases = held_out_cases(patients, subtypes, test_fraction, test_patients)
    training = {case: patients[case] for case in patients.keys() - test_cases}
    folds = patient_folds(training, subtypes)
    if len(folds) < 2:
        remedy = "Add cases, or lower --test-fraction"
        raise InputError.at(cases.folder, "would have fewer than two patients to make folds of", remedy)
    record = SplitRecord(
        made_from=None if problems else digest,
        folds=folds,
        test_cases=test_cases,
        subtypes=subtypes,
        no_subtype={case: reason for case, reason in reasons.items() if case not in subtypes},
        fitted=fitted,
    )
    return record, problems
