"""The features of every case in a cohort, as one table."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from nnunet_ext.batch import for_each_case
from nnunet_ext.cases import Case
from nnunet_ext.cases.loading import load_case
from nnunet_ext.cases.task_detection import detect_task
from nnunet_ext.cohorts import find_cases
from nnunet_ext.dataset_json import find_dataset_json
from nnunet_ext.errors import InputError, Problem, UsageError, listing
from nnunet_ext.io.output_directory import OutputFiles, stage_file
from nnunet_ext.masks import find_predictions, find_references
from nnunet_ext.pairing import pair_with_cases
from nnunet_ext.postprocessing.radiomics.features import lesion_features
from nnunet_ext.postprocessing.radiomics.lesions import NoLesion
from nnunet_ext.postprocessing.radiomics.reference import Pyradiomics
from nnunet_ext.postprocessing.subtypes import Preset, require_preset
from nnunet_ext.storage import PathLike, write_csv
from nnunet_ext.tasks import Task, TaskLike, get_task
from nnunet_ext.volumes import Volume

log = logging.getLogger(__name__)

Engine = Callable[[Mapping[str, Volume], Volume, Task], dict[str, float]]


@dataclass(frozen=True)
class Radiomics:
    task: Task
    features: dict[str, dict[str, float]]
    """By case and by name."""
    no_subtype: dict[str, str]
    """Why each of the other sound cases has nothing to measure."""
    problems: list[Problem]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for features in self.features.values() for name in features))


def radiomics(
    source: PathLike,
    output: PathLike | None = None,
    *,
    masks: PathLike | None = None,
    task: TaskLike | None = None,
    preset: Preset = "default",
    engine: Literal["builtin", "pyradiomics"] = "builtin",
    parameters: PathLike | None = None,
) -> Radiomics:
    """Measure the largest lesion of each case that has a mask: its own, or else one in the folder `masks`.

    `output` is a CSV file with one row a case. `parameters` is a pyradiomics file, in place of a preset.
    The pyradiomics `engine` runs in the interpreter that `NNUNET_EXT_PYRADIOMICS_PYTHON` names.
    """
    measure = _engine(engine, preset, parameters)
    if output and Path(output).suffix.lower() != ".csv":
        raise UsageError.at(Path(output), "does not end in .csv", "Name a new CSV file")
    if output:
        OutputFiles(Path(output).parent, [Path(output).name]).require_replaceable()
    asked = get_task(task) if task else None
    cases = {case.id: case for case in find_cases(source, asked)}
    chosen = asked or _detect_cohort_task(list(cases.values()), masks)
    found = find_predictions(masks, chosen) if masks else find_references(source, chosen)
    paired, unpaired = pair_with_cases(found, cases)
    if not paired:
        cause = f"has no mask for any case in {source}"
        raise InputError.at(Path(masks or source), cause, "Name each mask after its case")
    if unlabelled := cases.keys() - paired.keys():
        log.warning("Passed over, for want of a mask: %s", listing(sorted(unlabelled), 3))

    def work(case: Case) -> dict[str, float] | str:
        images = load_case(case, chosen, normalize=False).images
        try:
            return measure(images, paired[case.id].read(chosen), chosen)
        except NoLesion as reason:
            return str(reason)

    outcomes, problems = for_each_case(work, {c: cases[c] for c in cases if c in paired}, "Measuring")
    if masks:  # among the scans, a file of no case is a stray, which has been logged
        cause, remedy = f"has no scans in {source}", "Add its scans, or take the mask out"
        problems += [Problem(found[name].paths[0], cause, remedy, name) for name in unpaired]
    result = Radiomics(
        chosen,
        {case: features for case, features in outcomes.items() if isinstance(features, dict)},
        {case: reason for case, reason in outcomes.items() if isinstance(reason, str)},
        problems,
    )
    if output and outcomes:
        names = result.names
        rows = ([c, result.no_subtype.get(c), *map(result.features.get(c, {}).get, names)] for c in outcomes)
        with stage_file(Path(output)) as temporary_path:
            write_csv(temporary_path, ["case", "no_subtype", *names], rows)
    return result


def _detect_cohort_task(cases: Sequence[Case], masks: PathLike | None) -> Task:
    labelled = [case for case in cases if any(file.kind == "mask" for file in case.files)]
    return detect_task(
        cases[0].folder,
        dataset_json_paths=map(find_dataset_json, [Path(masks or cases[0].folder), cases[0].folder]),
        case_ids=[case.id for case in labelled or cases],
    )


def _engine(name: str, preset: Preset, parameters: PathLike | None) -> Engine:
    require_preset(preset)
    if parameters and (name != "pyradiomics" or preset != "default"):
        cause = "is a file of pyradiomics' settings, in place of a preset"
        raise UsageError.at("--parameters", cause, "Pass it with --engine pyradiomics, and without --preset")
    if name == "pyradiomics":
        return Pyradiomics(preset, parameters)
    if name != "builtin":
        raise UsageError.at("--engine", f"{name} is not an engine", "Choose builtin or pyradiomics")
    return partial(lesion_features, preset=preset)
