"""Fit subtypes and rules, and judge the whole procedure on patients whom it has not seen."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from nnunet_ext.batch import for_each_case, progress_bar
from nnunet_ext.cohorts import Sources
from nnunet_ext.errors import InputError, Problem, UsageError, listing
from nnunet_ext.evaluation.pieces import Integers
from nnunet_ext.evaluation.references import Reference
from nnunet_ext.folds import leaked_cases
from nnunet_ext.io.output_directory import OutputFiles
from nnunet_ext.masks import MaskFile, find_predictions, find_references, patient_of_pair
from nnunet_ext.nnunet.model_directory import ALL_FOLD, parse_fold, parse_validation_fold
from nnunet_ext.pairing import pair_with_cases
from nnunet_ext.postprocessing.forecast import Forecast
from nnunet_ext.postprocessing.radiomics.features import Features, features_or_reason
from nnunet_ext.postprocessing.report import write_fit_report
from nnunet_ext.postprocessing.results import GLOBAL, PER_SUBTYPE, UNPROCESSED, Ablation, RuleFit
from nnunet_ext.postprocessing.rules import Evidence, Limits, Rule, Rules
from nnunet_ext.postprocessing.scans import Scans
from nnunet_ext.postprocessing.search import METHODS
from nnunet_ext.postprocessing.selection import Selection
from nnunet_ext.postprocessing.subtypes import Preset, Subtypes, fit_subtypes, require_preset
from nnunet_ext.postprocessing.tables import Table
from nnunet_ext.storage import PathLike, write_json
from nnunet_ext.tasks import Task, TaskLike, get_task


def fit_rules(
    predictions: PathLike,
    references: PathLike,
    task: TaskLike,
    output: PathLike | None = None,
    *,
    images: Sources | None = None,
    preset: Preset = "default",
    source_task: TaskLike | None = None,
) -> RuleFit:
    """Fit rules on out-of-fold `predictions`, and write them to `output`, with a report beside them.

    With `images`, the predicted tumours are grouped into subtypes, which may get rules of their own.
    """
    task = get_task(task)
    require_preset(preset)
    if output is not None:
        _get_output_files(Path(output)).require_replaceable()
    true = find_references(references, task, get_task(source_task) if source_task else None)
    predicted, unpaired = pair_with_cases(find_predictions(predictions, task), true)
    predicted = _out_of_fold(predicted, true, task)
    scans = None if images is None else Scans(images, predicted, task)

    def measure(file: MaskFile) -> tuple[Table, Features | str | None]:
        mask = file.read(task)
        table = Table.of(*Reference.read(true[file.case], task).align_prediction(mask), task)
        return table, features_or_reason(scans.read(file), mask, task, preset) if scans else None

    measured, problems = for_each_case(measure, predicted, "Measuring")
    problems += [Problem(Path(references), "has no mask for this case", "Add it", case) for case in unpaired]
    patients = {case: patient_of_pair(true[case], predicted[case], task) for case in measured}
    if len(set(patients.values())) < 2:
        cause = f"has usable masks of fewer than two patients ({listing(measured) or 'none'})"
        raise InputError(
            *problems, Problem(Path(predictions), cause, "Add more, so that rules can be tested")
        )

    method = METHODS[preset]
    forecast = Forecast([table for table, _ in measured.values()], task, method.doing_nothing(task))
    selection = Selection(forecast, method, np.array(list(patients)), np.array(list(patients.values())))
    features = {case: found for case, (_, found) in measured.items() if isinstance(found, dict)}
    procedure = _Procedure(selection, features, preset)
    with progress_bar("Searching", len(measured)) as advance:
        ablation = procedure.ablation(advance)
        fitted = procedure.run(np.arange(len(measured)))
    if scans is None:
        del ablation[PER_SUBTYPE]
    first, *_, last = (fmean(fmean(dice.values()) for dice in step.values()) for step in ablation.values())
    evidence = Evidence(metric="lesion_dice", cases=len(measured), unprocessed=first, held_out=last)

    rules = Rules(
        task=task.reference,
        **dict(Rule.of(fitted.rule, task)),
        evidence=evidence,
        subtype_rules={subtype: Rule.of(rule, task) for subtype, rule in fitted.own_rules.items()},
        subtypes=fitted.subtypes if fitted.own_rules else None,
    )
    no_subtype = {case: found for case, (_, found) in measured.items() if isinstance(found, str)}
    fit = RuleFit(
        rules, evidence, problems, ablation, preset, patients, fitted.subtypes, features, no_subtype
    )
    if output is not None:
        with _get_output_files(Path(output)).stage() as staging:
            write_json(staging / Path(output).name, rules)
            write_fit_report(staging / report_beside(output).name, fit)
    return fit


def _get_output_files(rules_path: Path) -> OutputFiles:
    if rules_path.is_dir():
        raise UsageError.at(rules_path, "is a directory", "Name the rules file, as in rules.json")
    return OutputFiles(rules_path.parent, [rules_path.name, report_beside(rules_path).name])


def _out_of_fold(
    predicted: dict[str, MaskFile], true: dict[str, MaskFile], task: Task
) -> dict[str, MaskFile]:
    """Only a model's own folders tell what it was trained on."""
    folders = {case: file.paths[0].parent.resolve() for case, file in predicted.items()}
    for folder in folders.values():
        if parse_fold(folder.parent) == ALL_FOLD:
            cause = "holds predictions for the model's own training cases"
            raise InputError.at(folder, cause, "Fit on the validation folders of folds 0 to 4")
    folds = {case: folder for case, folder in folders.items() if parse_validation_fold(folder)}
    leaked = leaked_cases(
        folds, {case: patient_of_pair(true[case], predicted.get(case), task) for case in true}
    )
    return {case: file for case, file in predicted.items() if case not in leaked}


def report_beside(rules: PathLike) -> Path:
    return Path(rules).with_suffix(".report.html")


@dataclass(frozen=True)
class _Fitted:
    subtypes: Subtypes | None
    rule: Limits
    own_rules: dict[int, Limits]


@dataclass(frozen=True)
class _Procedure:
    """Everything that is learnt from cases, so that everything can be tested on others."""

    selection: Selection
    features: Mapping[str, Features]
    preset: Preset

    def run(self, cases: Integers) -> _Fitted:
        names = self.selection.names[cases].tolist()
        subtypes = fit_subtypes(
            {name: self.features[name] for name in names if name in self.features}, self.preset
        )
        return _Fitted(subtypes, *self.selection.choose(cases, self._members(subtypes, cases)))

    def ablation(self, advance: Callable[[float], None]) -> Ablation:
        forecast, names = self.selection.forecast, self.selection.names.tolist()
        cases = np.arange(len(names))
        unprocessed = forecast.by_region(self.selection.method.doing_nothing(forecast.task), cases)
        by_one, by_subtype = unprocessed.copy(), unprocessed.copy()
        for seen, unseen in self.selection.folds(cases):
            fitted = self.run(seen)
            by_one[unseen] = by_subtype[unseen] = forecast.by_region(fitted.rule, unseen)
            members = self._members(fitted.subtypes, unseen)
            for subtype, rule in fitted.own_rules.items():
                by_subtype[members[subtype]] = forecast.by_region(rule, members[subtype])
            advance(len(unseen))
        regions = forecast.task.ranked_regions
        return {
            step: {
                name: dict(zip(regions, row, strict=True))
                for name, row in zip(names, table.tolist(), strict=True)
            }
            for step, table in {UNPROCESSED: unprocessed, GLOBAL: by_one, PER_SUBTYPE: by_subtype}.items()
        }

    def _members(self, subtypes: Subtypes | None, cases: Integers) -> dict[int, Integers]:
        if subtypes is None:
            return {}
        names = self.selection.names[cases].tolist()
        found = np.array(
            [subtypes.assign(self.features[name]) if name in self.features else -1 for name in names]
        )
        return {subtype: cases[found == subtype] for subtype in range(subtypes.count)}
