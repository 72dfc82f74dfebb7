"""Time `fit-rules` and `postprocess` with subtypes on full-size cases, as commands.

usage: rules.py [--cases N] [--task T]

A few real scans and many real, noisy predictions are linked under N names. The predictions are of other
patients than the scans, which changes the features' values but not their cost.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from table import DATA, Row, cost_of, print_table, seconds_of

from nnunet_ext.cohorts import find_cases
from nnunet_ext.postprocessing import Rule, Rules
from nnunet_ext.postprocessing.subtypes import fit_subtypes
from nnunet_ext.storage import write_json
from nnunet_ext.tasks import get_task
from nnunet_ext.volumes import Volume, read_grid, read_volume, write_volume


def link_cases(data: Path, work: Path, count: int) -> None:
    pairs, task = data / "pairs" / "real_gli", get_task("brats2023-gli")
    scans = find_cases([data / "native" / name for name in ("brats2023_gli", "brats2018")], task)
    names = sorted(path.name for path in (pairs / "prediction").iterdir())
    names = [names[index] for index in np.random.default_rng(0).permutation(len(names))]
    for part in ("prediction", "reference", "scans"):
        (work / part).mkdir()
    for number in range(count):
        case, source = f"case{number:05d}", number % len(names)
        scan = scans[source % len(scans)]
        for sequence in task.sequences:
            path = scan.image(sequence).path.resolve()
            (work / "scans" / f"{case}-{sequence}{''.join(path.suffixes)}").symlink_to(path)
        for part in ("prediction", "reference"):
            path = work / part / f"{case}.nii.gz"
            if number == source:
                mask = read_volume(pairs / part / names[source]).data.astype(np.uint8)
                write_volume(path, Volume(mask, read_grid(scan.image("t1c").path)))
            else:
                path.symlink_to(path.with_name(f"case{source:05d}.nii.gz"))


def with_subtypes(rules: Rules) -> Rules:
    """The fit may find no use for subtypes, and then `postprocess` would skip the images."""
    made_up = fit_subtypes({str(size): {"shape_VoxelVolume": 1e4 * size} for size in range(1, 11)})
    return (
        rules
        if rules.needs_images
        else rules.model_copy(update={"subtypes": made_up, "subtype_rules": {0: Rule()}})
    )


def measure(cases: int = 1000, task: str = "brats2023-gli") -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        link_cases(DATA, work, cases)
        predictions, rules, images = work / "prediction", work / "rules.json", ("--images", work / "scans")
        fitting = ("fit-rules", predictions, work / "reference", "--task", task, "-o", rules, *images)
        seconds, memory = cost_of("nnunet-ext", *fitting)
        yield Row(f"`fit-rules --images`, {cases:,} cases", seconds / 60, unit="min", most=15 * cases / 1000)
        yield Row("Its peak memory", memory / 1000, unit="GB", most=4)

        write_json(rules, with_subtypes(Rules.read(rules)))
        cleaning = ("postprocess", predictions, "-o", work / "clean", "--rules", rules, *images)
        yield Row("`postprocess --images`, a case", seconds_of("nnunet-ext", *cleaning) / cases, most=1)
        yield Row("Its rerun, a case", seconds_of("nnunet-ext", *cleaning) / cases)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--task", default="brats2023-gli", help="One that numbers labels as BraTS 2023 does.")
    print_table(measure(**vars(parser.parse_args())))
