"""Time the scorer for each pair on one core, reading included, beside the plain algorithm of the tests.

The plain algorithm takes the leaderboard scripts' steps on whole arrays, with the same distance library.
It is timed on just a few pairs, evenly spread.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean

import nibabel
import numpy as np
from table import DATA, Row, print_table

from nnunet_ext.evaluation import score_case
from nnunet_ext.tasks import Task, get_task
from nnunet_ext.volumes import read_volume

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import plain_scorer

PLAIN_PAIRS = 4


def ours(paths: list[Path], task: Task) -> None:
    prediction, reference = map(read_volume, paths)
    score_case(prediction.data, reference.data, task, reference.grid.spacing)


def plain(paths: list[Path], task: Task) -> None:
    prediction, reference = map(nibabel.load, paths)
    masks = [np.asarray(image.dataobj) for image in (prediction, reference)]
    for region in task.ranked_regions:
        plain_scorer.score(*masks, task, region, reference.header.get_zooms())


def seconds(scorer: Callable[[list[Path], Task], None], paths: list[Path], task: Task) -> float:
    start = time.process_time()
    scorer(paths, task)
    return time.process_time() - start


def measure() -> Iterator[Row]:
    warnings.simplefilter("ignore", DeprecationWarning)
    folder = DATA / "pairs" / "real_gli"
    pairs = [[path, folder / "reference" / path.name] for path in sorted(folder.glob("prediction/*.nii.gz"))]
    step = -(-len(pairs) // PLAIN_PAIRS)
    for name, limit in (("brats2023-gli", 0.25), ("brats2024-ssa", 0.35)):
        task = get_task(name)
        times = [seconds(ours, pair, task) for pair in pairs]
        slow = [seconds(plain, pair, task) for pair in pairs[::step]]
        yield Row(f"`score_case`, `{name}`, a real pair", mean(times[::step]), mean(slow), least_ratio=2)
        yield Row(f"The slowest of {len(pairs)} pairs", max(times), most=limit)


if __name__ == "__main__":
    print_table(measure())
