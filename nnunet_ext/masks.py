"""Folders of masks: which case each one belongs to, and how it numbers its labels."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from nnunet_ext.cases.case import CaseFile, group_by_case, validate_case_id
from nnunet_ext.cases.discovery import scan_directory
from nnunet_ext.cases.identity import make_ids_unique
from nnunet_ext.cases.path_table import read_path_table
from nnunet_ext.cases.sequence_names import REFERENCE_SUFFIXES, get_stem
from nnunet_ext.cases.task_detection import detect_task
from nnunet_ext.dataset_json import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    find_dataset_json,
    read_dataset_json,
    writer_of,
)
from nnunet_ext.errors import InputError, listing
from nnunet_ext.labels import Numbering, read_mask, require_same_numbers
from nnunet_ext.nnunet.model_directory import ALL_FOLD, parse_validation_fold
from nnunet_ext.storage import PathLike
from nnunet_ext.tables import is_table
from nnunet_ext.tasks import Task, builtin_tasks, known_patient, patient_of
from nnunet_ext.volumes import Volume

_PREDICTION_SUFFIXES = ("pred", "prediction", *REFERENCE_SUFFIXES)
_GENERIC_SUFFIX = re.compile(rf"(^|[-_. ]+)({'|'.join(_PREDICTION_SUFFIXES)})$", re.IGNORECASE)
_TIMEPOINT_SUFFIX = re.compile(r"[-_. ]t[12]$", re.IGNORECASE)


@dataclass(frozen=True)
class MaskFile:
    """One case's mask. More than one path is a fault, which reading reports for that case alone."""

    case: str
    paths: tuple[Path, ...]
    numbering: Numbering
    stated_patient: str | None
    """From a table, or from the record of a converted data set."""
    is_named_by_us: bool
    """Then its name is its scan's ID, and nothing else."""

    def read(self, task: Task) -> Volume:
        validate_case_id(self.case, self.paths[0])
        if len(self.paths) > 1:
            raise InputError.at(listing(self.paths), "each claims to be the case's mask", "Keep one of them")
        return read_mask(self.paths[0], self.numbering, task)


def patients_of_groups(same_patient: Iterable[list[str]]) -> dict[str, str]:
    """Stored files list each patient's cases without a name, so the first case lends its own."""
    return {case: group[0] for group in same_patient for case in group}


def patient_of_pair(reference: MaskFile, prediction: MaskFile | None, task: Task) -> str:
    stated = reference.stated_patient or (prediction.stated_patient if prediction else None)
    return stated or patient_of(reference.case, task)


def find_predictions(folder: PathLike, task: Task) -> dict[str, MaskFile]:
    """Masks numbered as the `dataset.json` with them says, or else as `task` does."""
    files = [file for file in _scan(folder, task, _PREDICTION_SUFFIXES) if file.kind != "image"]
    # A model's folder may hold copies of its folds' masks, and the in-fold ones of `fold_all`.
    out_of_fold = [
        file
        for file in files
        if parse_validation_fold(file.path.relative_to(folder).parent) not in (None, ALL_FOLD)
    ]
    if out_of_fold or writer_of(Path(folder)) == "predict":
        # The directories of folds identify neither cases nor patients.
        files = [replace(file, case=get_stem(file.path.name), patient=None) for file in out_of_fold or files]
    else:
        files = _extract_dataset_ids(files, task)
    return _collect(Path(folder), files, task, lambda _: task)


def find_references(source: PathLike, task: Task, forced: Task | None = None) -> dict[str, MaskFile]:
    """As `find_predictions`, except that a mask under its data set's own file name keeps that numbering.

    `source` may be a table of paths. `forced` overrules what names and records say.
    """
    if is_table(Path(source)):
        files = [file for file in read_path_table(Path(source), task) if file.kind == "mask"]
    else:
        scanned = _scan(source, task, REFERENCE_SUFFIXES)
        image_ids = {file.case for file in scanned if file.kind == "image"}
        files = _extract_dataset_ids(_without_further_images(scanned, task), task, image_ids)
    return _collect(Path(source), files, task, lambda file: _native_task(file, task), forced)


def _scan(directory: PathLike, task: Task, mask_suffixes: Sequence[str]) -> list[CaseFile]:
    """`P1_T1` and `P1_T2` are time points, not sequences, if no other file has the ID `P1`."""
    files: list[CaseFile] = []
    for case in group_by_case(make_ids_unique(scan_directory(directory, task, mask_suffixes), task)):
        stems = [get_stem(file.path.name) for file in case.files]
        are_timepoints = all(map(_TIMEPOINT_SUFFIX.search, stems)) and not known_patient(case.id, task)
        mentions_sequence = (
            all(file.is_inferred and file.sequences for file in case.files) and len(case.sequences) == 1
        )
        if (are_timepoints or mentions_sequence) and case.folder.name not in IMAGE_FOLDERS:
            files += [
                CaseFile(file.path, stem, "other") for file, stem in zip(case.files, stems, strict=True)
            ]
        else:
            files += case.files
    return files


def _without_further_images(files: list[CaseFile], task: Task) -> list[CaseFile]:
    """Beside named masks, a file such as `ID_adc` or `localizer` is not one. Downloads hold many."""
    if not any(file.kind == "mask" for file in files):
        return [file for file in files if file.kind == "other"]
    cases = {file.case for file in files if file.kind != "other"}
    unlabelled = cases - {file.case for file in files if file.kind == "mask"}
    scan_folders = {file.path.parent for file in files if file.kind == "image"}

    def is_mask(file: CaseFile) -> bool:
        name = file.case
        if name in cases:
            return name in unlabelled
        extends_an_id = _id_within(name, task) != name or any(
            name[: gap.start()] in cases for gap in re.finditer(r"\W|_", name)
        )
        is_stray = file.path.parent in scan_folders and not known_patient(name, task)
        return not (extends_an_id or is_stray)

    return [file for file in files if file.kind == "mask" or (file.kind == "other" and is_mask(file))]


def _native_task(file: CaseFile, task: Task) -> Task:
    """Return the task of the data set whose file name `file` has, or else `task`."""
    is_foreign = file.kind == "mask" and not task.patient(file.case)
    native_task = detect_task(
        file.path,
        case_ids=[file.case] if is_foreign else [],
        select_edition=lambda editions: editions[0],
        get_default=lambda: task,
    )
    if native_task is not task and task.reference is task:
        require_same_numbers(task, native_task, file.path)
    return native_task


def _collect(
    root: Path,
    files: list[CaseFile],
    task: Task,
    task_of: Callable[[CaseFile], Task],
    forced: Task | None = None,
) -> dict[str, MaskFile]:
    @cache
    def recorded(parent: Path) -> tuple[Numbering | None, dict[str, str]]:
        folders = [parent, *(above for above in parent.parents if above.is_relative_to(root))]
        path = next(filter(None, map(find_dataset_json, folders)), None)
        return described_by(path) if path else (None, {})

    @cache
    def described_by(path: Path) -> tuple[Numbering | None, dict[str, str]]:
        origin = read_dataset_json(path).nnunet_ext
        patients = patients_of_groups(origin.same_patient if origin else [])
        numbering = None if forced else Numbering.recorded_in(path, task)
        return numbering, {case: patient.upper() for case, patient in patients.items()}

    if not files:
        raise InputError.at(root, "holds no masks", "Give a folder of CASE.nii.gz files")
    masks, is_ours = {}, root.is_dir() and writer_of(root) == "predict"
    for case in group_by_case(files):
        numbering, patients = recorded(case.folder)
        paths, patient = tuple(file.path for file in case.files), case.stated_patient or patients.get(case.id)
        numbering = numbering or Numbering.of(forced or task_of(case.files[0]))
        masks[case.id] = MaskFile(case.id, paths, numbering, patient, is_ours)
    return masks


def _extract_dataset_ids(
    files: Sequence[CaseFile], task: Task, image_ids: Collection[str] = ()
) -> list[CaseFile]:
    """Rename each mask to the dataset ID in its name or its directory's name, unless two names have that ID.

    The IDs in `image_ids` and those of nnU-Net's label directories are final.
    """

    def extract_id(file: CaseFile) -> str:
        if file.case in image_ids or file.path.parent.name in LABEL_FOLDERS:
            return file.case
        if file.patient and known_patient(file.path.parent.parent.name, task):
            return file.case  # a visit below a dataset ID
        name = _GENERIC_SUFFIX.sub("", _id_within(file.case, task))
        if name and known_patient(name, task):
            return name
        directory_id = _id_within(file.path.parent.resolve().name, task)
        return directory_id if not name or known_patient(directory_id, task) else name

    new_ids = list(map(extract_id, files))
    old_ids = defaultdict(set)
    for file, new_id in zip(files, new_ids, strict=True):
        old_ids[new_id].add(file.case)
    return [
        replace(file, case=new_id, patient=None)
        if new_id != file.case and len(old_ids[new_id]) == 1
        else file
        for file, new_id in zip(files, new_ids, strict=True)
    ]


def _id_within(name: str, task: Task) -> str:
    """Strip whatever surrounds an ID of a known form."""
    for known in [task, *builtin_tasks().values()]:
        for pattern in known.case_ids:
            match = re.search(pattern, name, re.IGNORECASE)
            if match and match[0] and not name[match.end() :][:1].isdecimal():
                return match[0]
    return name
