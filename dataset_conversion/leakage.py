"""Keeping a patient from being on both sides of a test."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nnunet_ext.batch import for_each_case
from nnunet_ext.cases import Case
from nnunet_ext.cases.path_table import is_path_table
from nnunet_ext.cohorts import find_cases
from nnunet_ext.dataset_conversion.duplicate_detection import (
    Fingerprint,
    fingerprint,
    fingerprinted_sequence,
    same_scans,
)
from nnunet_ext.dataset_conversion.head_sampling import Head
from nnunet_ext.dataset_conversion.keypoints import Keypoints, detect_keypoints, find_matching_scans
from nnunet_ext.dataset_conversion.manifest import MANIFEST, Manifest
from nnunet_ext.dataset_conversion.mapping_tables import listed_for_training
from nnunet_ext.errors import InputError, Problem
from nnunet_ext.tables import is_table
from nnunet_ext.tasks import Task, known_patient
from nnunet_ext.volumes import Volume
from nnunet_ext.workspace import Workspace


@dataclass(frozen=True)
class ScanContent:
    """What identifies a scan without its name."""

    fingerprint: Fingerprint
    keypoints: Keypoints | None
    """Comparing these costs more, so they are detected only to exclude overlap."""

    @classmethod
    def from_image(cls, image: Volume, *, with_keypoints: bool) -> Self:
        head = Head.from_voxels(image.data.T)
        return cls(fingerprint(image.data, head), detect_keypoints(image, head) if with_keypoints else None)


@dataclass(frozen=True)
class Overlap:
    """The cases that a new data set must not share a patient with."""

    named: dict[str, str]
    """Why each case is ruled out by its name."""
    scans: dict[str, ScanContent]

    @classmethod
    def read(
        cls, others: Iterable[str], patients: Mapping[str, str], task: Task, workspace: Workspace
    ) -> Self:
        """Each of `others` is a mapping table, a source of scans, or a data set's ID or name."""
        named: dict[str, str] = {}
        scans: dict[str, ScanContent] = {}
        for other in others:
            has_paths = is_path_table(Path(other), task)
            if is_table(Path(other)) and not has_paths:
                named |= dict.fromkeys(
                    listed_for_training(Path(other), patients), f"{other} lists the patient"
                )
                continue
            dataset = workspace.dataset_name(other)
            source = workspace.raw / dataset if dataset else Path(other)
            if not source.is_dir() and not has_paths:
                remedy = "Give a mapping table, a table of paths, a folder of scans, or a data set's ID"
                raise InputError.at(other, "is no file, folder or data set", remedy)
            cases = find_cases(source, task)
            stated = {case.id: case.stated_patient for case in cases if has_paths}
            if (source / MANIFEST).is_file():
                stated = {
                    case: entry.patient for case, entry in Manifest.read(source / MANIFEST).cases.items()
                }
            # Names of no known form, such as `case1`, say nothing across cohorts.
            there = {known_patient(case.id, task) for case in cases}
            there |= {patient for case, patient in stated.items() if patient != case.upper()}
            named |= {
                case: f"{source} has the patient" for case, patient in patients.items() if patient in there
            }
            scans |= {f"{case} in {source}": scan for case, scan in _read_scans(cases, task).items()}
        return cls(named, scans)

    def by_content(self, scans: Mapping[str, ScanContent], patients: Mapping[str, str]) -> dict[str, str]:
        """Why each case is ruled out by its own scan, or by another of its patient's."""
        sides = (scans, self.scans)
        # Fingerprints tolerate a wrong orientation in the header, and keypoints a changed outline.
        matches = dict(same_scans(*({case: s.fingerprint for case, s in side.items()} for side in sides)))
        queries, others = ({case: s.keypoints for case, s in side.items() if s.keypoints} for side in sides)
        matches |= find_matching_scans({c: query for c, query in queries.items() if c not in matches}, others)
        reasons = {patients[case]: f"{case} is the same scan as {other}" for case, other in matches.items()}
        return {case: reasons[patient] for case, patient in patients.items() if patient in reasons}


def repeated_scans(fingerprints: Mapping[str, Fingerprint]) -> dict[str, str]:
    """For each scan that an earlier case has too, that case."""
    return {case: first for case, first in same_scans(fingerprints, fingerprints) if first != case}


def _read_scans(cases: list[Case], task: Task) -> dict[str, ScanContent]:
    sequence = fingerprinted_sequence(task)

    def read(case: Case) -> ScanContent:
        return ScanContent.from_image(case.read_image(sequence), with_keypoints=True)

    scans, problems = for_each_case(read, {case.id: case for case in cases}, "Reading scans to exclude")
    if problems:
        cause = "cannot rule out a scan that it cannot read"
        raise InputError(*problems, Problem("--exclude-overlap", cause, "Repair or remove the cases above"))
    return scans
