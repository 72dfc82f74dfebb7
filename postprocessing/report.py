"""The fit's report: one file that needs no network."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnunet_ext.evaluation.report import write_page
from nnunet_ext.evaluation.statistics import standard_error
from nnunet_ext.postprocessing.arrays import Floats
from nnunet_ext.postprocessing.results import UNPROCESSED, RuleFit
from nnunet_ext.storage import PathLike
from nnunet_ext.tasks import get_task

# By case, then by ranked region.
Scores = Mapping[str, Mapping[str, float]]

# Okabe and Ito's colours, which stay apart for colour-blind readers, and three more.
COLOURS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#1d2329",
    "#b8a800",
    "#7f4fc9",
    "#8c6d4f",
)


class _Estimate(NamedTuple):
    mean: float
    error: float


class _Step(NamedTuple):
    name: str
    dice: list[_Estimate]
    """For each ranked region, and then for their mean."""
    gain: _Estimate | None


class _Point(NamedTuple):
    case: str
    subtype: int
    x: float
    y: float
    """Both run from 0 to 1."""


def write_fit_report(
    path: PathLike, fit: RuleFit, earlier_steps: Mapping[str, Scores] = {}, weights: Mapping[str, float] = {}
) -> None:
    """`earlier_steps` led to the masks that the rules were fitted on, so they replace "unprocessed".

    They are shaped as `fit.ablation`, and cover its cases. `weights` are those of an ensemble's members.
    """
    own = {name: scores for name, scores in fit.ablation.items() if name != UNPROCESSED or not earlier_steps}
    task = get_task(fit.rules.task)
    write_page(
        Path(path),
        "nnunet_ext.postprocessing",
        fit=fit,
        task=task,
        steps=_steps({**earlier_steps, **own}, fit, task.ranked_regions, weights),
        weights=weights,
        points=_points(fit),
        colours=COLOURS,
    )


def _steps(
    steps: Mapping[str, Scores], fit: RuleFit, regions: list[str], members: Mapping[str, float]
) -> list[_Step]:
    def estimate(values: Floats) -> _Estimate:
        return _Estimate(float(values.mean()), standard_error(values, list(fit.patients.values())))

    rows = []
    before: Floats | None = None
    for name, scores in steps.items():
        table = np.array([[scores[case][region] for region in regions] for case in fit.patients])
        means = table.mean(axis=1)
        gain = None if before is None or name in members else estimate(means - before)
        rows.append(_Step(name, [*map(estimate, table.T), estimate(means)], gain))
        # Members are not steps after one another, and what follows them has the best one to beat.
        if before is None or name not in members or means.mean() > before.mean():
            before = means
    return rows


def _points(fit: RuleFit) -> list[_Point]:
    if fit.subtypes is None:
        return []
    places = np.array([fit.subtypes.project(features) for features in fit.features.values()])
    places = (places - places.min(axis=0)) / np.ptp(places, axis=0).clip(1e-12)
    return [
        _Point(case, fit.subtypes.assign(features), *place)
        for (case, features), place in zip(fit.features.items(), places.tolist(), strict=True)
    ]
