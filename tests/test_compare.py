import csv

import numpy as np
import pytest
from helpers import gli
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from nnunet_ext.errors import InputError
from nnunet_ext.evaluation import Evaluation, RegionScores, compare
from nnunet_ext.evaluation.statistics import holm, signed_rank_test, summarise
from nnunet_ext.tasks import get_task

TASK = "brats2024-men-rt"
BASELINE = np.linspace(0.5, 0.8, 10)
# Ten distinct sizes, of which only the smallest is a loss.
GAINS = np.arange(1, 11) / 100 * np.array([-1, *[1] * 9])


def evaluation(folder, dice, cases=None, task=TASK):
    cases = cases or [gli(number) for number in range(len(dice))]
    regions = get_task(task).all_regions
    scores = {
        case: dict.fromkeys(regions, RegionScores(float(value), 1, 1, 0, 1, 0, 1, 0, 0))
        for case, value in zip(cases, dice, strict=True)
    }
    Evaluation(get_task(task), scores, []).write(folder)
    return folder


def test_the_test_and_its_effect_size_follow_by_counting(tmp_path):
    shuffled = [gli(number) for number in reversed(range(10))]
    folders = [
        evaluation(tmp_path / "old", BASELINE),
        evaluation(tmp_path / "new", (BASELINE + GAINS)[::-1], shuffled),
    ]
    dice, *unchanged = compare(folders).tests
    # Of the 1,024 ways to sign ten ranks, two at each end are as extreme.
    assert (dice.p, dice.p_holm) == pytest.approx((4 / 1024, 6 * 4 / 1024))
    assert dice.rank_biserial == pytest.approx((54 - 1) / 55)
    assert dice.ci_low < dice.difference == pytest.approx(0.053)
    assert 0.02 < dice.ci_low < dice.ci_high < 0.08
    assert {(test.difference, test.p, test.p_holm) for test in unchanged} == {(0, 1, 1)}


def test_patients_can_be_the_pairs(tmp_path):
    cases = [gli(number // 2, number % 2) for number in range(10)]
    folders = [
        evaluation(tmp_path / name, dice, cases) for name, dice in [("a", BASELINE), ("b", BASELINE + GAINS)]
    ]
    dice = compare(folders, by_patient=True).tests[0]
    assert (dice.pairs, dice.p) == (5, pytest.approx(2 / 32))


def test_names_stay_text_in_every_table(tmp_path, run):
    folders = [
        evaluation(tmp_path / "=a_b", BASELINE),
        evaluation(tmp_path / "50%|\\input", BASELINE + GAINS),
    ]
    result = run("compare", *folders, "-o", tmp_path / "out")
    assert result.out == (tmp_path / "out" / "comparison.md").read_text()
    assert r"| 50%\|\\input vs =a\_b |" in result.out
    latex = (tmp_path / "out" / "comparison.tex").read_text()
    assert r"50\%\textbar{}\textbackslash{}input vs =a\_b & GTV & Dice & 0.650 & 0.703" in latex
    with (tmp_path / "out" / "comparison.csv").open() as file:
        assert next(csv.DictReader(file))["baseline"] == "'=a_b"


def test_scores_survive_a_german_spreadsheet(tmp_path):
    folder = evaluation(tmp_path, BASELINE, ["-1", *"abcdefghi"])
    clean = Evaluation.read(folder)
    text = (folder / "cases.csv").read_text().replace(",", ";").replace(".", ",")
    (folder / "cases.csv").write_text(f"Ergebnisse\n\n{text}", encoding="utf-8-sig")
    assert Evaluation.read(folder) == clean
    assert clean.values("GTV", "dice").tolist() == BASELINE.tolist()
    assert "-1" in clean.scores


@pytest.mark.parametrize(
    ("dice", "task", "message"), [(BASELINE[:9], TASK, gli(9)), (BASELINE, "brats2023-gli", "one --task")]
)
def test_evaluations_that_do_not_pair_are_refused(tmp_path, dice, task, message):
    with pytest.raises(InputError, match=message):
        compare([evaluation(tmp_path / "a", BASELINE), evaluation(tmp_path / "b", dice, task=task)])


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holm_follows_its_definition(p_values):
    ranked = sorted(p_values)
    expected = [min(1, max(q * (len(ranked) - i) for i, q in enumerate(ranked) if q <= p)) for p in p_values]
    assert holm(np.array(p_values)).tolist() == pytest.approx(expected)


def test_the_interval_is_scipys_and_copies_of_a_patient_do_not_narrow_it():
    values = np.random.default_rng(1).beta(5, 2, 80)
    patients = list(map(str, range(80)))
    (summary,) = summarise(values[:, None], patients)
    expected = stats.bootstrap([values], np.mean, method="percentile", random_state=0).confidence_interval
    assert (summary.ci_low, summary.ci_high) == pytest.approx(expected, abs=0.004)
    assert (summary.std, summary.q1, summary.median) == pytest.approx(
        (stats.tstd(values), *np.percentile(values, [25, 50]))
    )
    (repeated,) = summarise(np.tile(values, 3)[:, None], patients * 3)
    assert (repeated.ci_low, repeated.ci_high) == pytest.approx((summary.ci_low, summary.ci_high))


@pytest.mark.parametrize(
    ("pairs", "decimals"), [(1, 9), (6, 0), (8, 1), (13, 9), (14, 1), (50, 9), (51, 9), (300, 0)]
)
def test_p_values_are_scipys_on_both_sides_of_its_limits(pairs, decimals):
    for seed in range(3):
        differences = np.random.default_rng(seed).normal(0.3, 1, pairs).round(decimals)
        assert signed_rank_test(differences)[1] == pytest.approx(stats.wilcoxon(differences).pvalue, rel=1e-9)
