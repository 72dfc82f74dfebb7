"""A cohort's scores, their summary, and the files that hold them."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.errors import InputError, Problem, listing
from nnunet_ext.evaluation.scores import RegionScores
from nnunet_ext.evaluation.statistics import Summary, summarise
from nnunet_ext.folds import cases_by_patient
from nnunet_ext.masks import patients_of_groups
from nnunet_ext.names import simplified
from nnunet_ext.storage import PathLike, StoredRecord, read_json, validated, write_csv, write_json
from nnunet_ext.tables import read_table
from nnunet_ext.tasks import Task, get_task, patient_of

CASE_COLUMNS = ("case", "region", *RegionScores._fields)
METRIC_TITLES = {
    "dice": "Dice",
    "precision": "Precision",
    "recall": "Recall",
    "hd95": "HD95",
    "lesion_dice": "Lesion Dice",
    "lesion_hd95": "Lesion HD95",
}


class _SummaryFile(StoredRecord):
    task: str | Task
    note: str | None = None
    cases: int
    same_patient: list[list[str]]
    problems: list[str]
    regions: dict[str, dict[str, Summary]]


@dataclass(frozen=True)
class Evaluation:
    task: Task
    scores: dict[str, dict[str, RegionScores]]
    """By case, then by region."""
    problems: list[Problem]
    patient_by_case: dict[str, str] = field(default_factory=dict)
    """Without an entry, a case's ID tells."""

    def values(self, region: str, metric: str) -> NDArray[np.float64]:
        return np.array([getattr(regions[region], metric) for regions in self.scores.values()], np.float64)

    @cached_property
    def patients(self) -> list[str]:
        return [self.patient_by_case.get(case) or patient_of(case, self.task) for case in self.scores]

    @cached_property
    def summary(self) -> dict[str, dict[str, Summary]]:
        """By region, then by metric."""
        metrics = RegionScores._fields
        tables = {
            region: [self.values(region, metric) for metric in metrics] for region in self.task.all_regions
        }
        return {
            region: dict(zip(metrics, summarise(np.transpose(columns), self.patients), strict=True))
            for region, columns in tables.items()
        }

    @property
    def note(self) -> str | None:
        source = self.task.scoring.borrowed_from
        return (
            source and f"{self.task.name} has no lesion-wise settings of its own, so those of {source} apply."
        )

    def write(self, folder: Path) -> None:
        rows = [
            (case, region, *row) for case, regions in self.scores.items() for region, row in regions.items()
        ]
        write_csv(folder / "cases.csv", CASE_COLUMNS, rows)
        patients = dict(zip(self.scores, self.patients, strict=True))
        summary = _SummaryFile(
            task=self.task.reference,
            note=self.note,
            cases=len(self.scores),
            same_patient=[group for group in cases_by_patient(patients) if len(group) > 1],
            problems=list(map(str, self.problems)),
            regions=self.summary,
        )
        write_json(folder / "summary.json", summary)

    @classmethod
    def read(cls, folder: PathLike) -> Self:
        """The scores in a folder that `evaluate` wrote, even after a spreadsheet has saved them again."""
        remedy = "Write it with `nnunet-ext evaluate`"
        path = Path(folder, "summary.json")
        summary = validated(_SummaryFile, read_json(path), path, remedy)
        task = get_task(summary.task)
        path, wanted = Path(folder, "cases.csv"), list(map(simplified, CASE_COLUMNS))
        table = read_table(path, lambda cells: set(wanted) <= set(map(simplified, cells)), remedy)
        columns = list(map(list(map(simplified, table.header)).index, wanted))

        scores: dict[str, dict[str, RegionScores]] = {}
        for number, cells in table.rows.items():
            case, region, *texts = (cells[column] for column in columns)
            regions = scores.setdefault(case.removeprefix("'"), {})
            try:
                # No score reaches a thousand, so a comma can only be a decimal one.
                *metrics, tp, fp, fn = (float(text.replace(",", ".")) for text in texts)
                if region in regions or not all(map(math.isfinite, metrics)):
                    raise ValueError("a repeated row, or a score that is not finite")
                regions[region] = RegionScores._make([*metrics, int(tp), int(fp), int(fn)])
            except (ValueError, OverflowError) as error:
                raise InputError.at(f"{path}, row {number}", f"cannot be used ({error})", remedy) from None
        incomplete = [case for case, regions in scores.items() if regions.keys() != task.all_regions.keys()]
        if incomplete or not scores:
            raise InputError.at(path, f"lacks regions for {listing(incomplete, 3) or 'any case'}", remedy)
        return cls(task, scores, [], patients_of_groups(summary.same_patient))
