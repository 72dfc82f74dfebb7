"""Time the demo, and what `study` does beside its steps, on a cohort and on ten times as much.

Real cases of 2 mm are repeated under new names. The study's steps are marked as done without being run.
"""

import logging
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from unittest.mock import patch

from commands import repeat
from table import DATA, Row, cost_of, print_table

from nnunet_ext.study import study, study_status
from nnunet_ext.study.ledger import Ledger
from nnunet_ext.study.steps import Step

COUNTS = (120, 1200)
RECIPE = "multi-encoder"


def mark_as_done(ledger: Ledger, steps: Sequence[Step], _: object) -> None:
    for step in steps:
        proof = ledger.folder / (step.proof or step.output)
        proof.parent.mkdir(parents=True, exist_ok=True)
        if step.trains:
            zipfile.ZipFile(proof, "w").close()
        else:
            proof.touch()
        ledger.record(step, "done")


def row(what: str, arguments: Sequence[object], function: Callable[[], object]) -> Row:
    seconds, memory = cost_of("nnunet-ext", "study", *arguments)
    start = time.perf_counter()
    function()
    return Row(f"{what} ({time.perf_counter() - start:.3f} s as a function; {memory:.0f} MB)", seconds)


def time_overhead(count: int, work: Path) -> Iterator[Row]:
    groups = [
        {"{0}/" + path.name.replace(case.name, "{0}"): path for path in case.iterdir()}
        for case in sorted((DATA / "cohort_2mm" / "brats2023_ssa").iterdir())
    ]
    scans, folder = repeat(groups, count, work / "scans"), work / "study"
    command = [scans, "--recipe", RECIPE, "-o", folder, "--task", "brats2023-gli", "--device", "cpu"]

    def call(dry_run: bool = False) -> object:
        return study(scans, RECIPE, folder, task="brats2023-gli", device="cpu", dry_run=dry_run)

    yield row(f"`study --dry-run`, {count} cases", [*command, "--dry-run"], lambda: call(dry_run=True))
    with patch("nnunet_ext.study.driver.run_locally", mark_as_done):
        call()
    yield row(f"`study`, finished, {count} cases", command, call)
    yield row(f"`study --status`, {count} cases", ["--status", "-o", folder], lambda: study_status(folder))


def time_demo(folder: Path) -> Row:
    seconds, _ = cost_of("nnunet-ext", "demo", folder)
    training = sum(step.seconds for step in study_status(folder).steps if step.name.startswith("train."))
    return Row(f"`demo` ({training:.0f} s of it in its two trainings)", seconds)


def measure() -> Iterator[Row]:
    logging.disable()
    with tempfile.TemporaryDirectory() as work:
        for count in COUNTS:
            yield from time_overhead(count, Path(work, str(count)))
        yield time_demo(Path(work, "demo"))


if __name__ == "__main__":
    print_table(measure())
