"""A study's tables, in the form of the papers'."""

import csv
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from nnunet_ext.dataset_conversion.manifest import MANIFEST, Manifest
from nnunet_ext.errors import listing
from nnunet_ext.evaluation import Evaluation, compare
from nnunet_ext.evaluation.results import METRIC_TITLES
from nnunet_ext.evaluation.typesetting import latex_table, markdown_table
from nnunet_ext.folds import FOLD_COUNT
from nnunet_ext.io.atomic import remove_path
from nnunet_ext.postprocessing import Rules
from nnunet_ext.storage import StoredRecord, read_json, write_text
from nnunet_ext.study import layout
from nnunet_ext.study.preparing import Overlap
from nnunet_ext.study.recipe import FITTED, Recipe
from nnunet_ext.tasks import get_task

SIGNIFICANCE = 0.05


class Cost(StoredRecord):
    """Of predicting one case with one fold."""

    device: str
    seconds: float
    peak_bytes: int | None = None
    parameters: int


@dataclass(frozen=True)
class _Table:
    name: str
    title: str
    rows: list[list[str]]
    notes: list[str]


def report(folder: Path, recipe: dict[str, Any], external: list[str], caveats: list[str]) -> None:
    """Write `results.md`, and each of its tables as LaTeX."""
    chosen = Recipe.model_validate(recipe)
    remove_path(folder / layout.TABLES)
    tested = _evaluations(folder, {method: (layout.TEST, method) for method in chosen.methods})
    tables = [
        *([_test_table(folder, chosen, tested)] if tested else []),
        *([_external_table(folder, chosen, external)] if external else []),
        *([_cost_table(folder, chosen, tested)] if chosen.measure_cost else []),
        *([_ablation_table(folder, chosen)] if chosen.fit else []),
    ]
    paragraphs = [f"{text}\n" for text in (_introduction(folder, chosen), *caveats)]
    for number, table in enumerate(tables, 1):
        paragraphs.append(f"## Table {number}. {table.title}\n")
        if table.rows:
            paragraphs.append(markdown_table(table.rows, text_columns=1))
            write_text(folder / layout.TABLES / f"{table.name}.tex", latex_table(table.rows, text_columns=1))
        paragraphs += [f"{note}\n" for note in table.notes]
    nothing = "Nothing was scored, as there is no test set, no external cohort and no fit.\n"
    write_text(folder / layout.RESULTS, "\n".join(paragraphs if tables else [*paragraphs, nothing]))


def _introduction(folder: Path, recipe: Recipe) -> str:
    (path,) = folder.glob(f"{layout.raw('Dataset*')}/{MANIFEST}")
    manifest = Manifest.read(path)
    sources = Counter(entry.source_task for entry in manifest.cases.values() if entry.mask)
    cases = listing(f"{count} of {task}" for task, count in sources.most_common())
    return (
        f"The labelled cases are {cases}, all numbered and scored as {get_task(manifest.task).name}. "
        f"{len(manifest.training_cases)} are for training, with {recipe.folds} of {FOLD_COUNT} folds. "
        f"New scans are predicted by {recipe.main_method}."
    )


def _evaluations(folder: Path, wanted: Mapping[str, tuple[str, str]]) -> dict[str, Evaluation]:
    folders = {title: folder / layout.evaluation(*names) for title, names in wanted.items()}
    return {title: Evaluation.read(path) for title, path in folders.items() if path.is_dir()}


def _test_table(folder: Path, recipe: Recipe, tested: dict[str, Evaluation]) -> _Table:
    marked, notes = set(), []
    if recipe.baseline and len(tested) > 1:
        tested = {recipe.baseline: tested[recipe.baseline]} | tested
        folders = [folder / layout.evaluation(layout.TEST, method) for method in tested]
        tests = compare(folders, folder / layout.TABLES, by_patient=True).tests
        marked = {(test.candidate, test.region, test.metric) for test in tests if test.p < SIGNIFICANCE}
        notes.append(
            f"A star marks a difference from {recipe.baseline} with p < {SIGNIFICANCE} in Wilcoxon's "
            f"signed-rank test, uncorrected. {layout.TABLES}/comparison.md has every p, and Holm's too."
        )
    cases = len(next(iter(tested.values())).scores)
    rows = _score_rows(tested, recipe.metrics, marked)
    return _Table("test", f"Test set of {cases} cases, mean ± SD", rows, notes)


def _external_table(folder: Path, recipe: Recipe, cohorts: list[str]) -> _Table:
    scored = _evaluations(folder, {cohort: (cohort, recipe.main_method) for cohort in cohorts})
    notes = []
    for cohort in cohorts:
        left_out = Overlap.model_validate(read_json(folder / layout.overlap(cohort))).left_out
        if cohort in scored:
            count = len(scored[cohort].scores)
            notes.append(f"{cohort}: {count} cases scored, and {len(left_out)} left out for overlap.")
        else:
            notes.append(f"{cohort}: not scored, as no labelled case is independent of the training data.")
    rows = _score_rows(scored, recipe.metrics, set()) if scored else []
    return _Table("external", f"External cohorts, by {recipe.main_method}, mean ± SD", rows, notes)


def _score_rows(
    evaluations: Mapping[str, Evaluation], metrics: Sequence[str], marked: set[tuple[str, str, str]]
) -> list[list[str]]:
    def cell(name: str, region: str, metric: str) -> str:
        summary, digits = evaluations[name].summary[region][metric], 1 if "hd95" in metric else 2
        star = "*" if (name, region, metric) in marked else ""
        return f"{summary.mean:.{digits}f} ± {summary.std:.{digits}f}{star}"

    columns = [(name, metric) for name in evaluations for metric in metrics]
    regions = next(iter(evaluations.values())).task.all_regions
    return [
        ["Region", *(f"{name} {METRIC_TITLES[metric]}" for name, metric in columns)],
        *([region, *(cell(name, region, metric) for name, metric in columns)] for region in regions),
    ]


def _cost_table(folder: Path, recipe: Recipe, tested: Mapping[str, Evaluation]) -> _Table:
    tissues = list(next(iter(tested.values())).task.labels) if tested else []
    titles = ["Inference time (s)", "Peak memory (MB)", "Parameters (M)"]
    rows = [["Network", *(f"Dice {tissue}" for tissue in tissues), *titles]]
    costs = {name: Cost.model_validate(read_json(folder / layout.cost(name))) for name in recipe.networks}
    for name, cost in costs.items():
        dice = [f"{tested[name].summary[tissue]['dice'].mean:.2f}" for tissue in tissues]
        memory = "n/a" if cost.peak_bytes is None else f"{cost.peak_bytes / 2**20:.0f}"
        rows.append([name, *dice, f"{cost.seconds:.2f}", memory, f"{cost.parameters / 1e6:.2f}"])
    devices = " and ".join(sorted({cost.device for cost in costs.values()}))
    return _Table("cost", "Accuracy and cost", rows, [f"For one case and one fold, on {devices}."])


def _ablation_table(folder: Path, recipe: Recipe) -> _Table:
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with (folder / layout.pipeline(FITTED) / "ablation.csv").open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            scores[row["step"]][row["region"]].append(float(row["lesion_dice"]))
    first = next(iter(scores.values()))
    rows = [["Step", *first, "Mean"]]
    # The networks come first, and `fit` knows them only by their trainers.
    names = [*recipe.networks, *list(scores)[len(recipe.networks) :]]
    for name, regions in zip(names, scores.values(), strict=True):
        means = list(map(fmean, regions.values()))
        rows.append([name, *(f"{mean:.3f}" for mean in [*means, fmean(means)])])
    title = f"Ablation: lesion-wise Dice on {len(next(iter(first.values())))} out-of-fold cases"
    note = f"Each is scored by a fit without its patient. See {layout.pipeline(FITTED)}/report.html."
    rules = Rules.read(folder / layout.pipeline(FITTED) / "rules.json")
    return _Table("ablation", title, rows, [note, " ".join(rules.sentences())])
