"""The search's scores are those that `evaluate` gives to the files that `postprocess` writes."""

import numpy as np
import pytest
from helpers import LPS, ORIENTATIONS, save

from nnunet_ext.errors import InputError
from nnunet_ext.evaluation import evaluate, lesion_dice
from nnunet_ext.postprocessing import Rule, Rules, forecast, postprocess
from nnunet_ext.postprocessing.rules import Limits
from nnunet_ext.postprocessing.tables import Table
from nnunet_ext.scoring_rules import ScoringRules
from nnunet_ext.tasks import Task, get_task
from nnunet_ext.volumes import read_volume

SHAPE = (44, 38, 32)
# Fusions without dilation, between regions that overlap, and a gap in the label numbers.
OWN = Task(
    name="own",
    sequences=("t1c",),
    labels={"NETC": 7, "SNFH": 2, "ET": 4},
    regions={"TC": ("NETC", "ET"), "ET": ("ET",), "SNFH": ("SNFH",)},
    scoring=ScoringRules(
        dilation=1,
        dilation_of={"ET": 0},
        min_lesion=3,
        predictions="grouped, sized in mm3",
        fusions={"ET": ("TC",), "SNFH": ("NETC", "ET"), "TC": ("SNFH",)},
    ),
)
TASKS = [
    "brats2023-gli",
    "brats2023-met",
    *(f"brats2024-{n}" for n in ("gli", "ped", "met", "ssa", "men-rt")),
]


def with_boxes(mask, random, numbers, count, longest):
    """Some reach the scan's edge, where dilation is cut short."""
    mask = mask.copy()
    for _ in range(count):
        corner, sides = random.integers(-2, SHAPE), random.integers(1, longest + 1, 3)
        box = tuple(slice(max(at, 0), max(at + side, 0)) for at, side in zip(corner, sides, strict=True))
        mask[box] = random.choice(numbers)
    return mask


def noisy_pair(random, numbers):
    """Lesions of several tissues. The prediction shifts them, misses some, and adds others and specks."""
    reference = np.zeros(SHAPE, np.uint8)
    for _ in range(random.integers(1, 6)):
        lesion = with_boxes(np.zeros(SHAPE, np.uint8), random, numbers, 150, 7)
        box = tuple(slice(at, at + random.integers(2, 16)) for at in random.integers(0, SHAPE))
        reference[box] = lesion[box]
    prediction = np.roll(reference, random.integers(-1, 2, 3), (0, 1, 2))
    prediction = with_boxes(prediction, random, [0, *numbers], random.integers(12), 9)
    prediction[(prediction > 0) & (random.random(SHAPE) < 0.02)] = random.choice(numbers)
    return with_boxes(prediction, random, numbers, random.integers(40), 2), reference


def rods(random, numbers):
    """Each may touch several of another tissue, so that the order of pieces decides the fusions."""
    mask = np.zeros(SHAPE, np.uint8)
    for _ in range(130):
        corner, sides = random.integers(0, SHAPE), random.permutation([1, 2, random.integers(4, 14)])
        mask[tuple(map(slice, corner, corner + sides))] = random.choice(numbers)
    return mask


def random_rule(random, task, in_voxels, leave_holes):
    sizes, shares, targets = (
        np.zeros(task.label_count),
        np.zeros(task.label_count),
        np.arange(task.label_count),
    )
    numbers = list(task.labels.values())
    sizes[numbers] = random.choice([0, 2, 4, 8, 30, 100], len(numbers))
    shares[numbers] = random.choice([0, 0, 0.15, 0.3], len(numbers))
    targets[numbers] = random.choice(numbers, len(numbers))
    return Limits(*(tuple(values.tolist()) for values in (sizes, shares, targets)), in_voxels, leave_holes)


def check_against_evaluate(folder, task, seed):
    random, task = np.random.default_rng(seed), get_task(task)
    numbers = list(task.labels.values())
    pairs = [noisy_pair(random, numbers) for _ in range(4)]
    pairs += [(mask, np.roll(mask, 1, 0)) for mask in (rods(random, numbers), rods(random, numbers))]
    nothing = np.zeros(SHAPE, np.uint8)
    pairs += [(nothing, pairs[0][1]), (pairs[1][0], nothing)]
    names, tables = [f"case{letter}" for letter in "abcdefgh"], []
    for name, (prediction, reference) in zip(names, pairs, strict=True):
        affine = LPS @ np.diag([*random.choice([0.5, 1, 1, 2.5], 3), 1])
        turns = [ORIENTATIONS[turn] for turn in random.integers(48, size=2)]
        paths = [
            save(folder / part / f"{name}.nii.gz", mask, affine, turn)
            for part, mask, turn in zip(("pred", "ref"), (prediction, reference), turns, strict=True)
        ]
        tables.append(Table.of(*map(read_volume, paths), task))

    rules = [random_rule(random, task, in_voxels=seed % 2 == 1, leave_holes=seed % 4 > 1) for _ in range(3)]
    # A mild rule leaves the most to group and to fuse.
    rules[0] = rules[0]._replace(
        sizes=tuple(min(size, 4) for size in rules[0].sizes), shares=(0,) * task.label_count
    )
    predicted, cases = forecast.Forecast(tables, task, rules[0]), np.arange(len(names))
    assert predicted.by_region(rules[1], cases[:0]).size == 0
    predicted.means(rules[1:], cases[::2])  # so that some scores are remembered, and some are new
    for rule, means in zip(rules, predicted.means(rules, cases), strict=True):
        postprocess(
            folder / "pred", folder / "clean", Rules(task=task.reference, **dict(Rule.of(rule, task)))
        )
        scores = evaluate(folder / "clean", folder / "ref", task).scores
        expected = [[scores[name][region].lesion_dice for region in task.ranked_regions] for name in names]
        np.testing.assert_allclose(predicted.by_region(rule, cases), expected, rtol=0, atol=1e-12)
        np.testing.assert_allclose(means, np.mean(expected, axis=1), rtol=0, atol=1e-12)
    written = (read_volume(folder / part / f"{names[0]}.nii.gz") for part in ("clean", "ref"))
    assert lesion_dice(*written, task) == dict(zip(task.ranked_regions, expected[0], strict=True))


@pytest.mark.parametrize(("seed", "task"), list(enumerate([*TASKS, OWN])), ids=[*TASKS, "own"])
def test_the_forecast_is_exact(tmp_path, monkeypatch, task, seed):
    monkeypatch.setattr(forecast, "_BATCH_COMPONENTS", 300)
    check_against_evaluate(tmp_path, task, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 112))
@pytest.mark.parametrize("task", [*TASKS, OWN], ids=[*TASKS, "own"])
def test_the_forecast_is_exact_on_many_more_masks(tmp_path, task, seed):
    check_against_evaluate(tmp_path, task, seed)


@pytest.mark.parametrize(("depth", "dice"), [(2, 2 / 3), (4, 1 / 2)], ids=["edge", "corner"])
def test_an_edge_is_enough_for_a_fusion_and_a_corner_is_not(tmp_path, depth, dice):
    reference = np.zeros(SHAPE, np.uint8)
    reference[2:4, 2:4, 2:4] = 3
    prediction = reference.copy()
    prediction[12:14, 2:4, 2:4] = 3
    prediction[4:12, 4:6, depth : depth + 2] = 1
    volumes = [
        read_volume(save(tmp_path / f"{n}.nii", mask)) for n, mask in enumerate([prediction, reference])
    ]
    task = get_task("brats2024-met")
    nothing = Rule().limits(task)
    scores = forecast.Forecast([Table.of(*volumes, task)], task, nothing).by_region(nothing, np.arange(1))
    assert scores[0, task.ranked_regions.index("ET")] == pytest.approx(dice)


def test_a_mask_of_sheer_noise_is_refused(tmp_path):
    mask = np.zeros((60, 60, 60), np.uint8)
    mask[::2, ::2, ::2] = 1
    volume = read_volume(save(tmp_path / "noise.nii.gz", mask))
    with pytest.raises(InputError, match="27,000 components, and the limit for a fit is 20,000"):
        Table.of(volume, volume, get_task("brats2024-gli"))
