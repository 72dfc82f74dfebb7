"""`report.html`: one file that needs no network."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

import jinja2

from nnunet_ext.alignment import resampled
from nnunet_ext.batch import for_each_case
from nnunet_ext.cases import Case
from nnunet_ext.errors import InputError
from nnunet_ext.evaluation.overlays import View, shown_sequence, three_views, tissue_colours
from nnunet_ext.evaluation.references import Reference
from nnunet_ext.evaluation.results import METRIC_TITLES, Evaluation
from nnunet_ext.masks import MaskFile
from nnunet_ext.storage import write_text

log = logging.getLogger(__name__)

WORST_CASES_SHOWN = 6


def write_report(
    path: Path,
    evaluation: Evaluation,
    predictions: Mapping[str, MaskFile],
    references: Mapping[str, MaskFile],
    scans: Sequence[Case] | None,
) -> None:
    task = evaluation.task
    sequence = shown_sequence(task.sequences)
    scan_of = {scan.id.casefold(): scan for scan in scans or []}

    def views(case: str) -> list[View]:
        if case.casefold() not in scan_of:
            raise InputError.at("--images", "has no such case", "Give the folder that holds its scans")
        predicted, true = Reference.read(references[case], task).align_prediction(
            predictions[case].read(task)
        )
        image = scan_of[case.casefold()].read_image(sequence)
        try:
            image = image.on(true.grid)
        except InputError:
            image = resampled(image, true.grid, is_mask=False)
        return three_views(image, true, predicted, task)

    def mean_dice(case: str) -> float:
        return fmean(evaluation.scores[case][region].dice for region in task.ranked_regions)

    usable = evaluation.scores.keys() - {problem.case for problem in evaluation.problems} if scans else set()
    worst = sorted(usable, key=lambda case: (mean_dice(case), case))[:WORST_CASES_SHOWN]
    pictures, faults = for_each_case(views, {case: case for case in worst}, "Drawing")
    for fault in faults:
        log.warning("No picture for %s", fault)

    write_page(
        path,
        "nnunet_ext.evaluation",
        evaluation=evaluation,
        metrics=METRIC_TITLES,
        pictures=pictures,
        mean_dice=mean_dice,
        sequence=sequence,
        colours=tissue_colours(task),
    )


def write_page(path: Path, package: str, **values: object) -> None:
    """Fill `package`'s `report.html.jinja`, which may include our `head.html.jinja`."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader(name, ".") for name in (package, "nnunet_ext.evaluation")]
        ),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    write_text(path, environment.get_template("report.html.jinja").render(values))
