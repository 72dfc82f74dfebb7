"""Paired tests between evaluations of the same cases."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.errors import InputError, UsageError, listing
from nnunet_ext.evaluation.results import METRIC_TITLES, Evaluation
from nnunet_ext.evaluation.statistics import bootstrap_interval, holm, signed_rank_test, sums_by_patient
from nnunet_ext.evaluation.typesetting import latex_table, markdown_table
from nnunet_ext.io.output_directory import OutputFiles
from nnunet_ext.storage import PathLike, write_csv, write_text

log = logging.getLogger(__name__)

CSV_NAME, MARKDOWN_NAME, LATEX_NAME = "comparison.csv", "comparison.md", "comparison.tex"


class PairedTest(NamedTuple):
    """Differences are the candidate's scores minus the baseline's."""

    baseline: str
    candidate: str
    region: str
    metric: str
    pairs: int
    baseline_mean: float
    candidate_mean: float
    difference: float
    ci_low: float
    ci_high: float
    rank_biserial: float
    """From -1, if the candidate is lower in every pair that differs, to 1."""
    p: float
    p_holm: float


@dataclass(frozen=True)
class Comparison:
    tests: list[PairedTest]

    def markdown(self) -> str:
        return markdown_table(self._cells(), text_columns=3)

    def latex(self) -> str:
        return latex_table(self._cells(), text_columns=3)

    def _cells(self) -> list[list[str]]:
        titles = ["Baseline", "Candidate", "Difference [95% CI]", "Rank-biserial", "p", "p (Holm)"]
        rows = [["Comparison", "Region", "Metric", *titles]]
        for test in self.tests:
            form = ".1f" if "hd95" in test.metric else ".3f"
            names = [f"{test.candidate} vs {test.baseline}", test.region, METRIC_TITLES[test.metric]]
            means = [f"{test.baseline_mean:{form}}", f"{test.candidate_mean:{form}}"]
            difference = f"{test.difference:+{form}} [{test.ci_low:+{form}}, {test.ci_high:+{form}}]"
            rows.append(
                [
                    *names,
                    *means,
                    difference,
                    f"{test.rank_biserial:+.2f}",
                    f"{test.p:.2g}",
                    f"{test.p_holm:.2g}",
                ]
            )
        return rows


def compare(
    evaluations: Sequence[PathLike], output: PathLike | None = None, *, by_patient: bool = False
) -> Comparison:
    """Test each folder from `evaluate` against the first, with two-sided Wilcoxon signed-rank tests.

    Holm's correction covers all the tests together. `by_patient` first averages each patient's cases.
    """
    if len(evaluations) < 2:
        raise UsageError.at("compare", "needs at least two evaluations", "Give the baseline's folder first")
    names = [Path(folder).resolve().name for folder in evaluations]
    if len(set(names)) < len(names):
        names = list(map(str, evaluations))
    baseline, *candidates = map(Evaluation.read, evaluations)
    columns = [(region, metric) for region in baseline.task.all_regions for metric in METRIC_TITLES]
    if not by_patient and len(set(baseline.patients)) < len(baseline.patients):
        log.warning("Some patients have several cases. --by-patient makes the tests' pairs independent.")
    units = baseline.patients if by_patient else list(baseline.scores)
    patients = sorted(set(units)) if by_patient else baseline.patients

    def table(evaluation: Evaluation) -> NDArray[np.float64]:
        by_case = np.transpose([evaluation.values(*column) for column in columns])
        if not by_patient:
            return by_case
        sums, counts = sums_by_patient(by_case, units)
        return np.asarray(sums / counts[:, None])

    before, rows = table(baseline), []
    for name, folder, candidate in zip(names[1:], evaluations[1:], candidates, strict=True):
        after = table(_in_order_of(baseline, candidate, Path(folder)))
        differences = after - before
        figures = np.vstack(
            [
                *(t.mean(axis=0) for t in (before, after, differences)),
                bootstrap_interval(differences, patients),
            ]
        )
        for column, means, paired in zip(columns, figures.T.tolist(), differences.T, strict=True):
            rows.append((names[0], name, *column, len(paired), *means, *signed_rank_test(paired)))
    corrected = holm(np.array([row[-1] for row in rows])).tolist()
    comparison = Comparison([PairedTest._make([*row, p]) for row, p in zip(rows, corrected, strict=True)])
    if output is not None:
        with OutputFiles(Path(output), [CSV_NAME, MARKDOWN_NAME, LATEX_NAME]).stage() as staging:
            write_csv(staging / CSV_NAME, PairedTest._fields, comparison.tests)
            write_text(staging / MARKDOWN_NAME, comparison.markdown())
            write_text(staging / LATEX_NAME, comparison.latex())
    return comparison


def _in_order_of(baseline: Evaluation, candidate: Evaluation, folder: Path) -> Evaluation:
    if candidate.task != baseline.task:
        cause = f"was scored as {candidate.task.name}, and the baseline as {baseline.task.name}"
        raise InputError.at(folder, cause, "Evaluate both with one --task")
    if unpaired := sorted(candidate.scores.keys() ^ baseline.scores.keys()):
        cause = f"has other cases than the baseline: {listing(unpaired, 3)}"
        raise InputError.at(folder, cause, "Evaluate both against the same references")
    return Evaluation(candidate.task, {case: candidate.scores[case] for case in baseline.scores}, [])
