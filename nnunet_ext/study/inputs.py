"""What goes into a study, and the mistakes in it."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.batch import for_each_case
from nnunet_ext.cases import Case
from nnunet_ext.cases.path_table import is_path_table
from nnunet_ext.cohorts import find_cases
from nnunet_ext.dataset_conversion.manifest import MANIFEST, Manifest
from nnunet_ext.dataset_conversion.sources import SourceCase, identify, merged_task
from nnunet_ext.errors import InputError, UsageError, listing
from nnunet_ext.folds import FOLD_COUNT
from nnunet_ext.io.hashing import hash_content
from nnunet_ext.nnunet.model_directory import FINAL_CHECKPOINT, ModelDirectory
from nnunet_ext.study import layout
from nnunet_ext.study.recipe import Recipe
from nnunet_ext.tasks import Task
from nnunet_ext.volumes import list_volume_files

DigestOf = Callable[[Path], str]


@dataclass(frozen=True)
class Cohort:
    sources: list[str]
    content: dict[str, object]
    """By case, all that could change a result."""
    bytes: int

    def __len__(self) -> int:
        return len(self.content)


@dataclass(frozen=True)
class Inputs:
    task: Task
    """That of the converted data set."""
    asked_task: Task | None
    labelled: Cohort
    external: dict[str, Cohort]
    unlabelled: Cohort | None
    exclusions: dict[str, str]
    """The tables and folders whose patients the external cohorts must not have, each with its digest."""
    weights: dict[str, tuple[str, str]]
    """The path and digest of the checkpoint that each network starts from."""
    caveats: list[str]

    @property
    def paths(self) -> list[Path]:
        cohorts = [self.labelled, *self.external.values(), *filter(None, [self.unlabelled])]
        sources = [source for cohort in cohorts for source in cohort.sources]
        return list(map(Path, [*sources, *self.exclusions, *(path for path, _ in self.weights.values())]))


def survey(
    recipe: Recipe,
    sources: Sequence[Path],
    asked: Task | None,
    external: Sequence[Path],
    unlabelled: Sequence[Path],
    exclusions: Sequence[Path],
    digest_of: DigestOf,
) -> Inputs:
    """Finds the mistakes that would otherwise show only after days of training."""
    found = identify(find_cases(sources, asked), asked, None)
    task = merged_task(found.values(), asked)
    patients = {source.patient for source in found.values() if _is_labelled(source.case)}
    # Every fold needs a patient, and a fit needs two in the folds that are trained.
    least_trained = FOLD_COUNT * (2 if recipe.fit and recipe.folds == 1 else 1)
    least = math.ceil(least_trained / (1 - recipe.test_fraction))
    if len(patients) < least:
        cause = f"has masks for {len(patients)} patients, and this recipe needs {least}"
        remedy = "Add labelled cases. If `check` shows sites as patients, give each site as a source"
        raise InputError.at(listing(sources), cause, remedy)

    cohorts: dict[str, Cohort] = {}
    for source in external:
        cases = identify(find_cases(source, asked or task), asked or task, None)
        if not any(_is_labelled(each.case) for each in cases.values()):
            raise UsageError.at(source, "has no masks to score against", "Give it as --unlabelled")
        merged_task(cases.values(), task)  # refuses other tissues, and missing sequences
        cohorts[_free_name(source, cohorts)] = _labelled_cohort([source], cases, digest_of)

    caveats = []
    if recipe.start_from:
        manifests = list(Path(recipe.start_from).glob(f"{layout.raw('Dataset*')}/{MANIFEST}"))
        exclusions = [*exclusions, *(path.parent for path in manifests)]
        earlier = {
            entry.patient for path in manifests for entry in Manifest.read(path).training_cases.values()
        }
        if seen := patients & earlier:
            caveats.append(
                f"The earlier study was trained on {len(seen)} of these patients, so scores may be too high."
            )
    starts = {network: _starting_weights(recipe, network) for network in recipe.networks}
    return Inputs(
        task,
        asked,
        _labelled_cohort(sources, found, digest_of),
        cohorts,
        _cohort(unlabelled, find_cases(unlabelled, asked or task), digest_of) if unlabelled else None,
        {str(path): _exclusion_digest(path, asked or task, digest_of) for path in exclusions if external},
        {network: (str(path), digest_of(path)) for network, path in starts.items() if path},
        caveats,
    )


def _is_labelled(case: Case) -> bool:
    return any(file.kind == "mask" for file in case.files)


def _cohort(sources: Sequence[Path], cases: Sequence[Case], digest_of: DigestOf) -> Cohort:
    def describe(case: Case) -> object:
        return sorted(
            (file.kind, file.sequences, digest_of(path))
            for file in case.files
            for path in list_volume_files(file.path)
        )

    content, _ = for_each_case(describe, {case.id: case for case in cases}, "Looking for changes")
    size = sum(file.path.stat().st_size for case in cases for file in case.files if file.path.is_file())
    return Cohort(list(map(str, sources)), content, size)


def _labelled_cohort(sources: Sequence[Path], found: dict[str, SourceCase], digest_of: DigestOf) -> Cohort:
    files = _cohort(sources, [source.case for source in found.values()], digest_of)
    content: dict[str, object] = {
        case: (files.content[case], source.patient, dict(source.numbering.tissues), source.case.is_held_out)
        for case, source in found.items()
        if _is_labelled(source.case)
    }
    return Cohort(files.sources, content, files.bytes)


def _exclusion_digest(path: Path, task: Task, digest_of: DigestOf) -> str:
    if path.is_file() and not is_path_table(path, task):
        return digest_of(path)
    content = _cohort([path], find_cases(path, task), digest_of).content
    return hash_content([content, digest_of(path)] if path.is_file() else content)


def _free_name(source: Path, taken: dict[str, Cohort]) -> str:
    name = "-".join(re.findall("[A-Za-z0-9]+", source.stem if source.is_file() else source.name))[:40]
    names = [name or "external", *(f"{name or 'external'}-{number}" for number in range(2, len(taken) + 3))]
    used = {other.lower() for other in (*taken, layout.TEST, layout.UNLABELLED)}
    return next(name for name in names if name.lower() not in used)


def _starting_weights(recipe: Recipe, network: str) -> Path | None:
    if own := recipe.settings_of(network).get("init_from"):
        if not Path(own).is_file():
            raise UsageError.at(own, f"is the init_from of {network}, but no file", "Give a checkpoint")
        return Path(own)
    if not recipe.start_from:
        return None
    model = layout.model("Dataset*", recipe.networks[network].trainer, network)
    directories = map(ModelDirectory, sorted(Path(recipe.start_from).glob(model)))
    finished = [path for directory in directories for path in directory.list_checkpoints(FINAL_CHECKPOINT)]
    if not finished:
        cause = f"is start_from, but has no finished fold of {network} with the same trainer"
        raise UsageError.at(recipe.start_from, cause, f"Give networks.{network} an init_from of its own")
    return finished[0]
