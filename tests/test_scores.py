"""The scorer on arrays."""

import csv
import itertools
import math

import numpy as np
import plain_scorer
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from nnunet_ext.errors import InputError
from nnunet_ext.evaluation import evaluate, score_case
from nnunet_ext.tasks import get_task

SHAPE = (60, 30, 30)


def boxes(*placed):
    """Each entry is a label, a corner, and the box's sides."""
    mask = np.zeros(SHAPE, np.uint8)
    for label, corner, sides in placed:
        mask[tuple(slice(at, at + side) for at, side in zip(corner, sides, strict=True))] = label
    return mask


def cube(x, side=5, label=3):
    return label, (x, 5, 5), (side,) * 3


def lesion_wise(prediction, reference, task, region="ET", spacing=(1, 1, 1)):
    return score_case(boxes(*prediction), boxes(*reference), task, spacing).regions[region][4:]


def test_a_shifted_cube():
    scores = score_case(boxes(cube(7, 10)), boxes(cube(5, 10)), "brats2023-gli", (1.5, 1, 1)).regions
    assert scores["ET"] == pytest.approx((0.8, 0.8, 0.8, 3, 0.8, 3, 1, 0, 0))
    assert scores["SNFH"] == (1, 1, 1, 0, 1, 0, 0, 0, 0)


@pytest.mark.parametrize(("task", "penalty"), [("brats2023-gli", 374), ("brats2024-gli", 337)])
def test_a_region_in_just_one_mask(task, penalty):
    assert score_case(boxes(), boxes(cube(5)), task).regions["ET"] == (0, 0, 0, penalty, 0, penalty, 0, 0, 1)
    assert score_case(boxes(cube(5)), boxes(), task).regions["ET"] == (0, 0, 0, penalty, 0, penalty, 0, 1, 0)


def test_one_stray_voxel_halves_the_score_in_2023_and_is_deleted_in_2024():
    prediction, reference = [cube(5), cube(40, 1)], [cube(5)]
    assert lesion_wise(prediction, reference, "brats2023-ssa") == (0.5, 187, 1, 1, 0)
    assert lesion_wise(prediction, reference, "brats2024-ssa") == (1, 0, 1, 0, 0)


@pytest.mark.parametrize(("gap", "lesions"), [(6, 1), (7, 2)])
def test_pieces_that_meet_after_three_steps_each_are_one_lesion(gap, lesions):
    pair = [cube(5), cube(10 + gap)]
    assert lesion_wise(pair, pair, "brats2023-gli") == (1, 0, lesions, 0, 0)


@pytest.mark.parametrize(("gap", "counts"), [(2, (1, 0, 0)), (3, (0, 1, 1))])
def test_a_near_miss_is_a_true_positive_with_no_overlap(gap, counts):
    dice, _, *actual = lesion_wise([cube(10 + gap)], [cube(5)], "brats2023-gli")
    assert (dice, tuple(actual)) == (0, counts)


def test_a_lesion_of_up_to_50_cubic_millimetres_is_not_scored_but_excuses_its_match():
    small = (3, (5, 5, 5), (5, 5, 2))
    assert lesion_wise([cube(5)], [small], "brats2023-gli") == (1, 0, 0, 0, 0)
    assert lesion_wise([], [small], "brats2023-gli", spacing=(1, 1, 1.1)) == (0, 374, 0, 0, 1)


def test_one_component_may_serve_two_lesions():
    bar = (3, (5, 5, 5), (30, 5, 5))
    dice, _, *counts = lesion_wise([bar], [cube(5), cube(30)], "brats2023-gli")
    assert (dice, counts) == (pytest.approx(2 * 125 / (125 + 750)), [2, 0, 0])


def test_enhancing_pieces_on_one_core_are_fused_in_2024():
    reference = [cube(5), (1, (10, 5, 5), (20, 5, 5)), cube(30)]
    assert lesion_wise(reference[:2], reference, "brats2023-ssa")[2:] == (1, 0, 1)
    assert lesion_wise(reference[:2], reference, "brats2024-ssa") == pytest.approx((2 / 3, 25, 1, 0, 0))


def test_radiotherapy_counts_false_positives_without_charging_them():
    tumour, stray = cube(5, label=1), cube(40, label=1)
    assert lesion_wise([tumour, stray], [tumour], "brats2024-men-rt", "GTV") == (1, 0, 1, 1, 0)
    assert lesion_wise([], [tumour], "brats2024-men-rt", "GTV") == (0, math.hypot(*SHAPE), 0, 0, 1)


def test_the_lesions_explain_the_score():
    result = score_case(boxes(cube(5), cube(50, 3)), boxes(cube(5), cube(20), cube(35, 1)), "brats2023-gli")
    assert [lesion[1:] for lesion in result.lesions if lesion.region == "ET"] == [
        ("tp", 125, 125, 1, 0, 7, 7, 7),
        ("fn", 125, 0, 0, 374, 22, 7, 7),
        ("too small", 1, 0, None, None, 35, 5, 5),
        ("fp", 0, 27, 0, 374, 51, 6, 6),
    ]


@pytest.mark.parametrize(
    ("prediction", "spacing", "message"),
    [
        (boxes(cube(5, label=4)), (1, 1, 1), "prediction: holds 4"),
        (boxes()[1:], (1, 1, 1), "shapes"),
        (boxes(), (1, 0, 1), "spacing"),
    ],
)
def test_bad_arrays_are_refused(prediction, spacing, message):
    with pytest.raises(InputError, match=message):
        score_case(prediction, boxes(), "brats2023-gli", spacing)


def random_mask(random, labels):
    """Small blobs of every label, some touching each other and some the border."""
    shape = (34, 30, 26)
    mask = np.zeros(shape, np.uint8)
    for label in random.permutation(labels):
        field = ndimage.gaussian_filter(random.normal(size=shape), random.uniform(1, 2.5), mode="wrap")
        mask[field > np.quantile(field, 1 - random.choice([0, 0.002, 0.01, 0.04]))] = label
    return mask


@pytest.mark.parametrize(
    "name",
    ["brats2023-gli", "brats2023-met", "brats2024-gli", "brats2024-met", "brats2024-ped", "brats2024-men-rt"],
)
@settings(max_examples=10)
@given(seed=st.integers(0, 2**32), spacing=st.sampled_from([(1, 1, 1), (0.5, 1.25, 3)]))
def test_random_masks_score_as_the_plain_algorithm_does(name, seed, spacing):
    task, random = get_task(name), np.random.default_rng(seed)
    reference, extra = (random_mask(random, list(task.labels.values())) for _ in range(2))
    prediction = np.where(extra != 0, extra, np.roll(reference, random.integers(-2, 3, 3), (0, 1, 2)))
    for region, scores in score_case(prediction, reference, task, spacing).regions.items():
        expected = plain_scorer.score(prediction, reference, task, region, spacing)
        assert {key: getattr(scores, key) for key in expected} == pytest.approx(expected, abs=1e-9)


def test_every_official_score_is_matched(real_data, tmp_path):
    tolerances = {
        "dice": 1e-6,
        "lesion_dice": 1e-6,
        "hd95": 1e-4,
        "lesion_hd95": 1e-4,
        "tp": 0,
        "fp": 0,
        "fn": 0,
    }
    with (real_data / "pairs" / "official_scores.csv").open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: (row["set"], row["task"]))
    assert len(rows) > 400
    for (name, task), group in itertools.groupby(rows, lambda row: (row["set"], row["task"])):
        official, pairs, chosen = list(group), real_data / "pairs" / name, tmp_path / name / task
        chosen.mkdir(parents=True)
        for case in {row["case"] for row in official}:
            (chosen / f"{case}.nii.gz").symlink_to(pairs / "prediction" / f"{case}.nii.gz")
        scores = evaluate(chosen, pairs / "reference", task, only_predicted=True).scores
        for row, (key, tolerance) in itertools.product(official, tolerances.items()):
            if row[key]:
                assert abs(getattr(scores[row["case"]][row["region"]], key) - float(row[key])) <= tolerance, (
                    row
                )
