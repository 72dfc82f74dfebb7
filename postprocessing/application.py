"""Apply rules to a folder of masks."""

from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.batch import for_each_case
from nnunet_ext.cohorts import Sources
from nnunet_ext.errors import Problem, UsageError
from nnunet_ext.folds import cases_by_patient
from nnunet_ext.io.hashing import hash_file
from nnunet_ext.io.mask_directory import CaseInputs, MaskDirectory
from nnunet_ext.masks import MaskFile, find_predictions
from nnunet_ext.postprocessing.cleaning import Changes, Removal, apply_rules, require_images
from nnunet_ext.postprocessing.rules import Rules
from nnunet_ext.postprocessing.scans import Scans
from nnunet_ext.storage import PathLike, write_csv
from nnunet_ext.tasks import get_task
from nnunet_ext.volumes import list_volume_files

REMOVED, REDEFINED, SUBTYPES = "removed.csv", "redefined.csv", "subtypes.csv"


@dataclass(frozen=True)
class Postprocessing:
    changes: dict[str, Changes]
    """By case, for every case whose cleaned mask is up to date."""
    up_to_date: list[str]
    """Those of them that an earlier run had written."""
    problems: list[Problem]


def postprocess(
    predictions: PathLike, output: PathLike, rules: Rules | PathLike, *, images: Sources | None = None
) -> Postprocessing:
    """Write each cleaned mask as `output/CASE.nii.gz`, with its own header and the task's label numbers.

    Rules by subtype need `images`. A mask is left alone if it, its inputs and the rules are as they were.
    """
    rules = rules if isinstance(rules, Rules) else Rules.read(rules)
    rules.check_tissues()
    require_images(rules, images)
    task, output = get_task(rules.task), Path(output)
    masks = find_predictions(predictions, task)
    scans = Scans(images, masks, task) if images is not None and rules.needs_images else None
    if output.resolve() == Path(predictions).resolve():
        raise UsageError.at(output, "is the input folder", "Choose another, so that the originals are kept")
    method = rules.model_dump(exclude={"evidence"})
    results = MaskDirectory(output, task, "postprocess", method, Changes, [REMOVED, REDEFINED, SUBTYPES])

    def read_inputs(file: MaskFile) -> CaseInputs:
        paths = [*file.paths, *(scans.paths(file) if scans else [])]
        hashes = [hash_file(part) for path in paths for part in list_volume_files(path)]
        return CaseInputs.from_files(paths, [file.numbering.tissues, *hashes])

    def clean(file: MaskFile) -> None:
        cleaned = apply_rules(file.read(task), rules, scans.read(file) if scans else None)
        results.write_case(file.case, status.pending[file.case], cleaned.mask, cleaned.changes)

    patients = {case: mask.stated_patient for case, mask in masks.items() if mask.stated_patient}
    with results.lock():
        results.require_only(masks)
        status = results.get_cache_status(read_inputs, masks)
        results.prepare(status, cases_by_patient(patients))
        _, problems = for_each_case(clean, {case: masks[case] for case in status.pending}, "Cleaning")
        for read_problems in results.find_corrected_masks(status.current).values():
            problems += read_problems
        changes = results.read_summaries()
        with results.tables.stage() as staging:
            _write_logs(staging, changes)
    changes = {
        case: value
        for case, value in changes.items()
        if results.is_computed_from(case, status.pending.get(case))
    }
    return Postprocessing(changes, status.current, status.problems + problems)


def _write_logs(output: Path, changes: dict[str, Changes]) -> None:
    removed = [(case, *removal) for case, of_case in changes.items() for removal in of_case.removals]
    write_csv(output / REMOVED, ["case", *Removal._fields], removed)
    redefined = [(case, *change) for case, of_case in changes.items() for change in of_case.redefined.items()]
    write_csv(output / REDEFINED, ["case", "tissue", "became"], redefined)
    subtypes = [(case, of_case.subtype, of_case.no_subtype) for case, of_case in changes.items()]
    write_csv(output / SUBTYPES, ["case", "subtype", "no_subtype"], subtypes)
