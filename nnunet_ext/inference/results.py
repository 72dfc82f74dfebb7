"""The output directory that `predict` and `ensemble` fill."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_ext.dataset_json import PROBABILITY_FOLDER, describe_task
from nnunet_ext.errors import Problem
from nnunet_ext.evaluation.overlays import write_overlay
from nnunet_ext.inference.meaning import Channels
from nnunet_ext.inference.prediction import Prediction
from nnunet_ext.inference.probabilities import write_probabilities
from nnunet_ext.io.mask_directory import CacheStatus, CaseInputs, MaskDirectory
from nnunet_ext.storage import Record, write_csv
from nnunet_ext.tasks import Task
from nnunet_ext.volumes import Volume

VOLUMES = "volumes.csv"


class CaseSummary(Record):
    volumes_ml: dict[str, float]
    flags: list[str]
    subtype: int | None = None


@dataclass(frozen=True)
class Predictions:
    folder: Path
    cases: dict[str, CaseSummary]
    reused: list[str]
    """The cases whose results an earlier run had left."""
    problems: list[Problem]


class ResultDirectory(MaskDirectory[CaseSummary]):
    def __init__(
        self,
        directory: Path,
        task: Task,
        method: object,
        channels: Channels,
        *,
        with_probabilities: bool,
        with_overlays: bool,
    ) -> None:
        super().__init__(directory, task, "predict", method, CaseSummary, [VOLUMES])
        self._channels, self.with_probabilities, self.with_overlays = (
            channels,
            with_probabilities,
            with_overlays,
        )

    def get_descriptions(self, description: dict[str, Any]) -> dict[Path, dict[str, Any]]:
        descriptions = super().get_descriptions(description)
        if self.with_probabilities:
            path = self.directory / PROBABILITY_FOLDER / "dataset.json"
            descriptions[path] = describe_task(self.task, "predict") | self._channels.description(self.task)
        return descriptions

    def get_auxiliary_paths(self, case: str) -> dict[Path, bool]:
        return {
            self.directory / PROBABILITY_FOLDER / f"{case}.nii.gz": self.with_probabilities,
            self.directory / "overlays" / f"{case}.png": self.with_overlays,
        }

    def write_prediction(
        self, case: str, inputs: CaseInputs, prediction: Prediction, scan: Volume | None
    ) -> None:
        probabilities_path, overlay_path = self.get_auxiliary_paths(case)
        estimate, writers = prediction.estimate, dict[Path, Callable[[Path], None]]()
        if self.with_probabilities:
            writers[probabilities_path] = lambda path: write_probabilities(
                path, estimate.probabilities, estimate.grid, estimate.box
            )
        if self.with_overlays and scan:
            writers[overlay_path] = lambda path: write_overlay(path, scan, prediction.mask, self.task)
        summary = CaseSummary(
            volumes_ml=prediction.volumes_ml, flags=prediction.flags, subtype=prediction.subtype
        )
        self.write_case(case, inputs, prediction.mask, summary, writers)

    def collect_results(self, status: CacheStatus, problems: list[Problem]) -> Predictions:
        """Return the up-to-date results. `problems` are those of computing the pending cases."""
        summaries, problems = self.read_summaries(), status.problems + problems
        for case, read_problems in self.find_corrected_masks(status.current).items():
            summaries[case].flags.append("corrected since")
            problems += read_problems
        unreadable = summaries.keys() & {problem.case for problem in status.problems}
        for case in unreadable:
            summaries[case].flags.append("input unreadable since")
        cases = {
            case: summaries[case]
            for case in sorted([*status.current, *status.pending, *unreadable])
            if case in summaries and self.is_computed_from(case, status.pending.get(case))
        }
        problems.sort(key=lambda problem: problem.case or "")
        return Predictions(self.directory, cases, status.current, problems)

    def write_volumes(self, result: Predictions) -> None:
        """Write a row for every mask in the directory, and for every case that failed."""
        regions, summaries = list(self.task.all_regions), self.read_summaries() | result.cases
        first_problems = {problem.case or "": problem for problem in reversed(result.problems)}
        for case, problem in first_problems.items():
            if case not in result.cases:
                previous = summaries.get(case)
                flags = [f"failed: {problem.where} {problem.cause}", *(["outdated"] if previous else [])]
                summaries[case] = CaseSummary(volumes_ml=previous.volumes_ml if previous else {}, flags=flags)
        columns = ["case", *(f"{region}_ml" for region in regions), "subtype", "flags"]
        rows = (
            [case, *map(row.volumes_ml.get, regions), row.subtype, "; ".join(row.flags)]
            for case, row in sorted(summaries.items())
        )
        with self.tables.stage() as staging:
            write_csv(staging / VOLUMES, columns, rows)
