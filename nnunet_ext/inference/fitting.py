"""Fit an ensemble's weights and post-processing on out-of-fold results, and store them as a pipeline."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np

from nnunet_ext.batch import for_each_case
from nnunet_ext.cases.task_detection import detect_task
from nnunet_ext.cohorts import Sources
from nnunet_ext.dataset_json import describe_task
from nnunet_ext.errors import InputError, Problem, UsageError, listing
from nnunet_ext.evaluation import lesion_dice
from nnunet_ext.evaluation.references import Reference
from nnunet_ext.folds import cases_by_patient, patient_folds
from nnunet_ext.inference import weights
from nnunet_ext.inference.meaning import tasks_with_labels_of
from nnunet_ext.inference.models import Model
from nnunet_ext.inference.out_of_fold import Opinions, out_of_fold_masks, shared_cases, without_leaks
from nnunet_ext.inference.pipeline import ABLATION, REPORT, Pipeline, member_names
from nnunet_ext.inference.weights import Shares
from nnunet_ext.io.output_directory import stage_directory
from nnunet_ext.masks import find_references, patient_of_pair
from nnunet_ext.postprocessing import Rules, fit_rules, write_fit_report
from nnunet_ext.postprocessing.subtypes import Preset, require_preset
from nnunet_ext.storage import PathLike, write_csv, write_json
from nnunet_ext.tasks import Task, TaskLike
from nnunet_ext.volumes import Grid, read_grid, write_volume
from nnunet_ext.workspace import Workspace

# Lesion-wise Dice by case, and then by region.
Scores = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Fit:
    folder: Path
    weights: dict[str, float]
    rules: Rules
    ablation: dict[str, Scores]
    """By step. Each case is scored by what was fitted without its patient."""
    problems: list[Problem]


def fit(
    models: Sources,
    output: PathLike,
    *,
    preset: Preset = "default",
    task: TaskLike | None = None,
    images: PathLike | None = None,
    workdir: PathLike | None = None,
) -> Fit:
    """Write a pipeline folder. `images` are the labelled training cases, by default the raw data set's."""
    require_preset(preset)
    pipeline = Pipeline.of(models, task=task)
    if task is None and not any(model.dataset.nnunet_ext for model in pipeline.models):
        pipeline = replace(pipeline, task=_detect_stock_task(pipeline))
    task, names = pipeline.task, member_names(pipeline.models)
    if not set(task.sequences) <= set(pipeline.sequences):  # subtypes can use only what the models are given
        task = task.model_copy(update={"sequences": pipeline.sequences, "endings": {}})
    pipeline.channels()
    saved = shared_cases([out_of_fold_masks(model, task) for model in pipeline.models])
    source = Path(images) if images else _raw_dataset(pipeline.models[0], workdir)
    references = find_references(source, task)
    saved = without_leaks(
        saved, {case: patient_of_pair(file, None, task) for case, file in references.items()}
    )

    grids: dict[str, Grid] = {}

    def scored(case: str) -> dict[Shares, dict[str, float]]:
        if case not in references:
            raise InputError.at(source, "has no mask for this case", "Give the training cases as --images")
        reference = Reference.read(references[case], task)
        grids[case] = reference.choose_grid(read_grid(saved[case][0][1]))
        opinions = Opinions(saved[case], grids[case])
        tried = weights.candidates(len(names), preset)
        return {
            shares: lesion_dice(*reference.align_prediction(opinions.mask(shares)), task) for shares in tried
        }

    with stage_directory(Path(output)) as folder, TemporaryDirectory(dir=folder) as scratch:
        scores, problems = for_each_case(scored, {case: case for case in saved}, "Weighing")
        patients = {case: patient_of_pair(references[case], None, task) for case in scores}
        if len(set(patients.values())) < 2:
            cause = "has usable out-of-fold results for fewer than two patients"
            raise InputError(*problems, Problem(pipeline.models[0].folder, cause, "Train more folds"))
        held_out: dict[str, Shares] = {}
        for fold in patient_folds(patients):
            held_out |= dict.fromkeys(fold, _fitted(scores, patients, preset, without=set(fold)))
        shares = _fitted(scores, patients, preset)

        def write_mask(case: str) -> None:
            mask = Opinions(saved[case], grids[case]).mask(held_out[case])
            write_volume(Path(scratch, f"{case}.nii.gz"), mask)

        problems += for_each_case(write_mask, {case: case for case in scores}, "Combining")[1]
        write_json(Path(scratch, "dataset.json"), describe_task(task, "predict", cases_by_patient(patients)))
        cleaning = fit_rules(scratch, source, task, images=source, preset=preset)

        steps = {name: weights.alone(index, len(names)) for index, name in enumerate(names)}
        steps |= {"equal weights": weights.equal(len(names))} if len(names) > 1 else {}
        cleaned = dict(cleaning.ablation)
        weighted = cleaned.pop("unprocessed")
        earlier = {step: {case: scores[case][tried] for case in weighted} for step, tried in steps.items()}
        earlier |= {"fitted weights": weighted} if len(names) > 1 else {}
        by_name = dict(zip(names, shares, strict=True))
        write_fit_report(folder / REPORT, cleaning, earlier, by_name)
        _write_ablation(folder / ABLATION, earlier | cleaned)
        kept = [model for model, share in zip(pipeline.models, shares, strict=True) if share]
        Pipeline(task, kept, list(filter(None, shares)), rules=cleaning.rules).write_into(folder)
    return Fit(Path(output), by_name, cleaning.rules, earlier | cleaned, problems + cleaning.problems)


def _fitted(
    scores: Mapping[str, Mapping[Shares, Mapping[str, float]]],
    patients: Mapping[str, str],
    preset: Preset,
    without: Collection[str] = (),
) -> Shares:
    """A patient's scans are not independent evidence, so each patient counts once."""
    groups = cases_by_patient({case: patient for case, patient in patients.items() if case not in without})
    by_patient = {
        shares: np.array([fmean(fmean(scores[case][shares].values()) for case in group) for group in groups])
        for shares in scores[groups[0][0]]
    }
    return weights.fitted(by_patient, preset)


def _detect_stock_task(pipeline: Pipeline) -> Task:
    """Tasks with the same labels may score differently, so for a stock model the cases' IDs decide."""
    model = pipeline.models[0]
    candidates = tasks_with_labels_of(model.description)
    if not candidates:
        return pipeline.task
    case_ids = list(out_of_fold_masks(model, pipeline.task))

    def select_edition(editions: list[Task]) -> Task:
        matching = [task for task in editions if task in candidates and all(map(task.patient, case_ids))]
        if len(matching) != 1:
            cause = f"could be a model for {listing(task.name for task in matching or candidates)}"
            raise UsageError.at(model.folder, cause, "Pass --task, whose score is what the fit improves")
        return matching[0]

    return detect_task(model.folder, case_ids=case_ids, select_edition=select_edition)


def _raw_dataset(model: Model, workdir: PathLike | None) -> Path:
    """Under `workdir`, beside the model's own `nnUNet_results`, or where nnU-Net's variables say."""
    name = model.plans.dataset_name
    beside = Workspace.locate(model.folder.resolve() / ".." / ".." / "..").raw / name
    folder = beside if workdir is None and beside.is_dir() else Workspace.locate(workdir).raw / name
    if not folder.is_dir():
        raise InputError.at(folder, "does not exist", "Pass --workdir, or the training cases as --images")
    return Path(folder)


def _write_ablation(path: Path, ablation: Mapping[str, Scores]) -> None:
    rows = (
        (step, case, region, round(dice, 6))
        for step, scores in ablation.items()
        for case, of_case in scores.items()
        for region, dice in of_case.items()
    )
    write_csv(path, ("step", "case", "region", "lesion_dice"), rows)
