"""Summaries and tests of scores, with intervals that repeat from run to run."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.storage import Record

RESAMPLES = 2000
# With more pairs than these, the signed-rank test takes the normal approximation.
MOST_EXACT, MOST_EXACT_WITH_TIES = 50, 13


class Summary(Record):
    mean: float
    std: float
    """Of the sample, and 0 for a single case."""
    median: float
    q1: float
    q3: float
    ci_low: float
    ci_high: float
    """The 95% bootstrap interval of the mean."""


def summarise(table: NDArray[np.float64], patients: Sequence[str]) -> list[Summary]:
    """One summary for each column of a table with one row for each case."""
    spread = table.std(axis=0, ddof=1 if len(table) > 1 else 0)
    quartiles = np.quantile(table, [0.5, 0.25, 0.75], axis=0)
    rows = np.vstack([table.mean(axis=0), spread, quartiles, bootstrap_interval(table, patients)])
    return [Summary(**dict(zip(Summary.model_fields, column, strict=True))) for column in rows.T.tolist()]


def bootstrap_interval(table: NDArray[np.float64], patients: Sequence[str]) -> NDArray[np.float64]:
    """The two rows that bound each column's mean. Whole patients are drawn, as their scans are alike."""
    sums, counts = sums_by_patient(table, patients)
    random = np.random.default_rng(0)
    means = []
    for _ in range(RESAMPLES):
        drawn = np.bincount(random.integers(len(counts), size=len(counts)), minlength=len(counts))
        means.append(drawn @ sums / (drawn @ counts))
    return np.asarray(np.quantile(means, [0.025, 0.975], axis=0))


def standard_error(values: NDArray[np.float64], patients: Sequence[str]) -> float:
    """That of the mean of one value for each case, with the patient as the unit. It takes two patients."""
    sums, counts = sums_by_patient((values - values.mean())[:, None], patients)
    return float(np.sqrt(np.square(sums).sum() * len(counts) / (len(counts) - 1)) / len(values))


def sums_by_patient(
    table: NDArray[np.float64], patients: Sequence[str]
) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Each patient's sum of rows, and number of rows."""
    names, index = np.unique(patients, return_inverse=True)
    sums = np.zeros((len(names), table.shape[1]))
    np.add.at(sums, index, table)
    return sums, np.bincount(index)


def signed_rank_test(differences: NDArray[np.float64]) -> tuple[float, float]:
    """The matched-pairs rank-biserial correlation, and Wilcoxon's two-sided p. Equal pairs take no part.

    The p is SciPy's, which takes a second for each test of a dozen pairs with ties.
    """
    changed = differences[differences != 0]
    if not len(changed):
        return 0.0, 1.0
    _, places, ties = np.unique(np.abs(changed), return_inverse=True, return_counts=True)
    ranks = (2 * ties.cumsum() - ties + 1)[places]  # doubled, so that shared ones are whole numbers
    signed, total = int(ranks @ np.sign(changed)), int(ranks.sum())
    if len(differences) > (MOST_EXACT if len(ties) == len(differences) else MOST_EXACT_WITH_TIES):
        return signed / total, math.erfc(abs(signed) / math.sqrt(2 * np.square(ranks).sum()))
    # The chance of each sum of the positive ranks, if every sign is the toss of a coin.
    chances = np.eye(1, total + 1)[0]
    for rank in ranks:
        chances = (chances + np.roll(chances, rank)) / 2
    return signed / total, min(2 * float(chances[(total + abs(signed)) // 2 :].sum()), 1.0)


def holm(p_values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Holm's step-down correction, which holds the chance of any false finding to the stated level."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)
