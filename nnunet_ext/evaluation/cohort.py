"""Score a folder of predictions."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from nnunet_ext.batch import each_case
from nnunet_ext.cohorts import find_cases
from nnunet_ext.errors import InputError, Problem, listing
from nnunet_ext.evaluation.references import Reference
from nnunet_ext.evaluation.report import write_report
from nnunet_ext.evaluation.results import Evaluation
from nnunet_ext.evaluation.scores import CaseScores, Lesion, score_checked_masks, worst_scores
from nnunet_ext.io.mask_directory import warn_of_mixed_methods
from nnunet_ext.io.output_directory import OutputFiles
from nnunet_ext.masks import MaskFile, find_predictions, find_references, patient_of_pair
from nnunet_ext.pairing import pair_with_cases
from nnunet_ext.storage import PathLike, csv_rows
from nnunet_ext.tasks import TaskLike, get_task

log = logging.getLogger(__name__)

OUTPUT_NAMES = ("cases.csv", "lesions.csv", "summary.json", "report.html")


def evaluate(
    predictions: PathLike,
    references: PathLike,
    task: TaskLike,
    output: PathLike | None = None,
    *,
    images: PathLike | None = None,
    only_predicted: bool = False,
    source_task: TaskLike | None = None,
) -> Evaluation:
    """Score every reference case, and write `cases.csv`, `lesions.csv`, `summary.json` and `report.html`.

    A missing or unusable prediction gets the worst scores and is reported, so it never drops out of a mean.
    `only_predicted` narrows the references to the cases that have a prediction, such as one fold's.
    With `images`, the report shows the worst cases.
    """
    task = get_task(task)
    true = find_references(references, task, get_task(source_task) if source_task else None)
    predicted, unpaired = pair_with_cases(find_predictions(predictions, task), true)
    if not predicted:
        cause = f"has {listing(unpaired, 2)}, but {references} has {listing(true, 2)}"
        raise InputError.at(Path(predictions), cause, "Name each prediction after its case")
    if unpaired:
        log.warning(
            "Not scored, since %s has no mask, such as CASE-seg.nii.gz, for: %s",
            references,
            listing(unpaired, 3),
        )
    warn_of_mixed_methods(Path(predictions))
    scans = None if images is None else find_cases(images, task)

    def score(file: MaskFile) -> tuple[CaseScores, list[Problem]]:
        reference = Reference.read(file, task)
        spacing = reference.mask.grid.spacing.tolist()
        try:
            if file.case not in predicted:
                remedy = "Add it, or pass --only-predicted to score just the predicted cases"
                raise InputError.at(Path(predictions), "has no mask for this case", remedy)
            prediction, mask = reference.align_prediction(predicted[file.case].read(task))
            prediction = prediction.on(mask.grid)
        except InputError as error:
            faults = [
                replace(p, case=file.case, cause=f"{p.cause}, so it scores worst") for p in error.problems
            ]
            return worst_scores(reference.mask.data, task, spacing), faults
        return score_checked_masks(prediction.data, mask.data, task, spacing), []

    wanted = {case: file for case, file in true.items() if case in predicted or not only_predicted}
    evaluation = Evaluation(
        task,
        {},
        [],
        {case: patient_of_pair(file, predicted.get(case), task) for case, file in wanted.items()},
    )
    output_files = None if output is None else OutputFiles(Path(output), OUTPUT_NAMES)
    with output_files.stage() if output_files else nullcontext() as staging:
        # A noisy prediction has hundreds of lesions, so they go to the file and are not kept.
        columns = ("case", *Lesion._fields)
        with csv_rows(staging / "lesions.csv", columns) if staging else nullcontext() as write:
            for case, (result, faults) in each_case(score, wanted, "Scoring", evaluation.problems):
                evaluation.scores[case] = result.regions
                evaluation.problems.extend(faults)
                if write:
                    write((case, *lesion) for lesion in result.lesions)
        if not evaluation.scores:
            raise InputError(*evaluation.problems)
        if staging:
            evaluation.write(staging)
            write_report(staging / "report.html", evaluation, predicted, true, scans)
    return evaluation
