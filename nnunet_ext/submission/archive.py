"""The archive of masks that a BraTS validation phase takes."""

import logging
import zipfile
from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.alignment import pad_cropped_mask
from nnunet_ext.batch import for_each_case
from nnunet_ext.cases import Case
from nnunet_ext.cohorts import find_cases
from nnunet_ext.errors import InputError, UsageError, listing
from nnunet_ext.io.mask_directory import warn_of_mixed_methods
from nnunet_ext.io.output_directory import stage_file
from nnunet_ext.masks import find_predictions
from nnunet_ext.pairing import pair_with_cases
from nnunet_ext.storage import PathLike
from nnunet_ext.tasks import Challenge, Task, TaskLike, builtin_tasks, get_task
from nnunet_ext.volumes import Grid, encode_volume, read_grid

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Archive:
    path: Path
    cases: list[str]


def submit_zip(predictions: PathLike, images: PathLike, task: TaskLike, output: PathLike) -> Archive:
    """Pack one `CASE.nii.gz` for each case in `images`, with its image's header and the task's label numbers.

    A challenge does not tell you about a missing or misplaced mask, so any fault means no archive at all.
    """
    task, output = get_task(task), Path(output)
    challenge_of(task)
    if output.suffix.lower() != ".zip":
        raise UsageError.at(output, "does not end in .zip", "Name the archive, as in submission.zip")
    cases = {case.id: case for case in find_cases(images, task)}
    masks, extra = pair_with_cases(find_predictions(predictions, task), cases)

    def encode(case: Case) -> bytes:
        grid = scan_grid(case, task)
        if case.id not in masks:
            raise InputError.at(Path(predictions), "has no mask for this case", f"Add {case.id}.nii.gz")
        return encode_volume(pad_cropped_mask(masks[case.id].read(task), grid).on(grid))

    contents, problems = for_each_case(encode, cases, "Packing")
    if problems:
        raise InputError(*problems)
    warn_of_mixed_methods(Path(predictions))
    if extra:
        log.warning("Left out, since %s has no such case: %s", images, listing(extra, 3))
    with (
        stage_file(output) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for case, content in contents.items():
            archive.writestr(f"{case}.nii.gz", content)
    return Archive(output, list(contents))


def challenge_of(task: Task) -> Challenge:
    if not (task.accepts_submissions and task.challenge):
        choices = ", ".join(name for name, other in builtin_tasks().items() if other.accepts_submissions)
        raise UsageError.at(task.name, "has no challenge to submit to", f"Choose one of {choices}")
    return task.challenge


def scan_grid(case: Case, task: Task) -> Grid:
    if not task.patient(case.id):
        raise InputError.at(case.folder, f"is not a case of {task.name}", "Check --task and --images")
    return read_grid(case.image(task.sequences[0]).path)
