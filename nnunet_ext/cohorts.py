"""Finding the cases in folders and tables."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from nnunet_ext.cases.case import Case, CaseFile, group_by_case
from nnunet_ext.cases.discovery import scan_directory
from nnunet_ext.cases.identity import make_ids_unique
from nnunet_ext.cases.path_table import read_path_table
from nnunet_ext.errors import InputError, listing
from nnunet_ext.storage import PathLike
from nnunet_ext.tables import is_table
from nnunet_ext.tasks import Task, known_patient

log = logging.getLogger(__name__)

# Comparing every scan with every other grows with the square of this, and stays minor up to here.
MAX_CASES = 20_000
_IGNORED_FILE_REMEDY = "To use it, name it as in CASE-t1c.nii.gz, or edit the table of `check --table`"

Sources = PathLike | Sequence[PathLike]


def as_list(sources: PathLike | int | Sequence[PathLike | int]) -> list[str]:
    return [str(sources)] if isinstance(sources, str | os.PathLike | int) else list(map(str, sources))


@dataclass(frozen=True)
class Cohort:
    cases: list[Case]
    ignored_files: list[CaseFile]


def find_cases(sources: Sources, task: Task | None = None, *, automatic_masks: bool = False) -> list[Case]:
    """Return the cases in `sources`, which are directories or tables of paths, and log the ignored files."""
    cohort = discover_cohort(sources, task, automatic_masks=automatic_masks)
    paths_by_reason = defaultdict(list)
    for file in cohort.ignored_files:
        paths_by_reason[file.ignore_reason].append(file.path)
    for reason, paths in paths_by_reason.items():
        log.warning("Ignored %s: %s. %s.", listing(paths, 3), reason, _IGNORED_FILE_REMEDY)
    return cohort.cases


def discover_cohort(sources: Sources, task: Task | None = None, *, automatic_masks: bool = False) -> Cohort:
    """Return the cases in `sources`, and the volumes that belong to none."""
    all_files = []
    for source in map(Path, as_list(sources)):
        files = read_path_table(source, task) if is_table(source) else scan_directory(source, task)
        if not any(file.kind == "image" for file in files):
            example = (
                f" ({files[0].path} {files[0].ignore_reason})" if files and files[0].kind == "other" else ""
            )
            remedy = "Name files as CASE-t1c.nii.gz and so on, or list them in a CSV. dcm2niix converts DICOM"
            raise InputError.at(source, f"holds no scans that can be recognised{example}", remedy)
        all_files += files
    # Sources may overlap, and a file that is reached twice is still one file.
    resolve = cache(os.path.realpath)
    unique_files = {}
    for file in make_ids_unique(all_files, task):
        directory, name = os.path.split(file.path)
        unique_files[resolve(directory), name, file.case, file.kind, file.sequences] = file
    files = list(unique_files.values())

    kinds = ["image", "mask", "automatic mask"] if automatic_masks else ["image", "mask"]
    ignored_files = [file for file in files if file.kind == "other"]
    cases = []
    get_image_directories = cache(lambda: {file.path.parent for file in files if file.kind == "image"})
    for case in group_by_case(file for file in files if file.kind in kinds):
        if case.sequences or known_patient(case.id, task) or case.folder not in get_image_directories():
            cases.append(case)
        else:
            ignored_files += [
                file.mark_ignored("is a mask whose name matches no images") for file in case.files
            ]
    if len(cases) > MAX_CASES:
        cause = f"holds {len(cases):,} cases, and the limit is {MAX_CASES:,}"
        raise InputError.at(listing(as_list(sources)), cause, "Work on a part at a time")
    labelled = {file.case for case in cases for file in case.files if file.kind != "image"}
    if unlabelled := {file.case for file in files if file.kind == "automatic mask"} - labelled:
        log.warning("Only --automatic-masks would label %s.", listing(sorted(unlabelled), 3))
    return Cohort(cases, ignored_files)
