"""Tasks: what a data set's files are called, and what their labels mean."""

import re
import tomllib
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from nnunet_ext.errors import InputError, UsageError, listing
from nnunet_ext.names import region_name, sequence_name
from nnunet_ext.scoring_rules import ScoringRules
from nnunet_ext.storage import PathLike, Record, read_text, validated


class Challenge(Record):
    """What a challenge requires of the masks in an archive."""

    id_pattern: str
    """The part of a case's ID that must end a file's name."""
    shape: tuple[int, int, int] | None = None


class Task(Record):
    """One data set's conventions, read from a TOML file: one in `task_records`, or a user's own."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9]+([-_.][A-Za-z0-9]+)*$")]
    case_ids: dict[str, str] = {}
    """Each pattern that a case's ID may match, and the patient's name in terms of its groups."""
    sequences: Annotated[tuple[str, ...], Field(min_length=1, max_length=10)]
    """In nnU-Net's channel order."""
    endings: dict[str, str] = {}
    """The sequence behind each unusual ending of a file's name."""
    frames: tuple[str, ...] = ()
    """The order of the sequences, where a case is one 4D file."""
    masks: tuple[str, ...] = ("seg", "mask", "label")
    """What follows the case's ID in the name of an expert's mask."""
    automatic_masks: tuple[str, ...] = ()
    labels: Annotated[dict[str, Annotated[int, Field(ge=1, le=255)]], Field(min_length=1)]
    """The number that stands for each tissue in this task's own files."""
    regions: dict[str, tuple[str, ...]] = {}
    """The regions that the task ranks by, as sets of tissues. Without any, it ranks by its tissues."""
    scoring: ScoringRules = ScoringRules(borrowed_from="brats2023-gli")
    converts_to: str | None = None
    """The current BraTS edition, for a task whose own numbering is out of date."""
    accepts_submissions: bool = False
    challenge: Challenge | None = None
    radiomics_spacing: Annotated[float, Field(ge=0.1, le=10)] | None = None
    """The side, in mm, of the voxels that a lesion is resampled to before its features are measured."""

    @field_validator("sequences", "frames")
    @classmethod
    def _name_sequences(cls, spellings: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(map(sequence_name, spellings))
        if len(set(names)) < len(names):
            raise ValueError(f"{listing(spellings)} has one sequence twice")
        return names

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.labels.values())) < len(self.labels):
            raise ValueError("two labels share one number")
        for region, tissues in self.regions.items():
            if not tissues or not set(tissues) <= self.labels.keys():
                raise ValueError(f"the region {region} must list some of {listing(self.labels)}")
            if region in self.labels and tissues != (region,):
                raise ValueError(f"the region {region} has a label's name")
        if unknown := set(map(sequence_name, self.endings.values())) - set(self.sequences):
            raise ValueError(f"endings stand for {listing(sorted(unknown))}, which sequences lacks")
        if unknown := self.scoring.named_regions - self.all_regions.keys():
            raise ValueError(f"scoring names {listing(sorted(unknown))}, which is no region or label")
        for pattern, patient in self.case_ids.items():
            try:
                re.sub(pattern, patient, "")
            except (re.error, IndexError) as error:
                raise ValueError(f"case_ids has {pattern}: {error}") from None
        return self

    @property
    def all_regions(self) -> dict[str, tuple[str, ...]]:
        """The ranked regions, then every other tissue on its own."""
        return self.regions | {tissue: (tissue,) for tissue in self.labels if tissue not in self.regions}

    @property
    def ranked_regions(self) -> list[str]:
        return list(self.regions or self.labels)

    @property
    def label_count(self) -> int:
        """The length of a table that is indexed by label number."""
        return max(self.labels.values()) + 1

    @property
    def reference(self) -> "Task | str":
        """What a stored file records: a built-in task's name, or the whole of a user's own."""
        return self.name if builtin_tasks().get(self.name) == self else self

    def numbers(self, region: str) -> list[int]:
        return [self.labels[tissue] for tissue in self.all_regions[region]]

    def patient(self, case: str) -> str | None:
        """The patient behind a case, or None if the ID is not one of this task's."""
        for pattern, patient in self.case_ids.items():
            if match := _compile_id_pattern(pattern).fullmatch(case):
                return match.expand(patient).upper()
        return None


TaskLike = Task | PathLike


@cache
def _compile_id_pattern(pattern: str) -> re.Pattern[str]:
    """Discovery tries every pattern on every case, and the lookup in `re`'s own cache would dominate."""
    return re.compile(pattern, re.IGNORECASE)


@cache
def builtin_tasks() -> dict[str, Task]:
    files = resources.files("nnunet_ext.task_records").iterdir()
    records = {
        file.name.removesuffix(".toml"): tomllib.loads(file.read_text(encoding="utf-8"))
        for file in files
        if file.name.endswith(".toml")
    }

    def inherited(name: str) -> dict[str, Any]:
        own = dict(records[name])
        return (inherited(own.pop("based_on")) if "based_on" in own else {}) | own

    return {name: Task(name=name, **inherited(name)) for name in sorted(records)}


def get_task(task: TaskLike) -> Task:
    """A built-in task by name, or a user's own by the path of its TOML file."""
    if isinstance(task, Task):
        return task
    if Path(task).suffix.lower() == ".toml":
        return _read_task(Path(task))
    return _builtin_task(str(task), "--task")


def tasks_naming(case: str) -> list[Task]:
    """The built-in tasks whose IDs look like this one, oldest first."""
    return [task for task in builtin_tasks().values() if task.patient(case)]


def known_patient(case: str, task: Task | None = None) -> str | None:
    """The patient behind an ID in the form of `task` or of a built-in task."""
    tasks = [*([task] if task else []), *builtin_tasks().values()]
    return next(filter(None, (known.patient(case) for known in tasks)), None)


def patient_of(case: str, task: Task | None) -> str:
    """A case with an ID of no known form, BIDS's included, is taken to be its patient's only one."""
    subject = re.match(r"sub-[a-z0-9]+(?=_)", case, re.IGNORECASE)
    return known_patient(case, task) or (subject[0] if subject else case).upper()


def _builtin_task(spelling: str, where: Path | str) -> Task:
    tasks = builtin_tasks()
    if (name := spelling.strip().lower().replace("_", "-")) not in tasks:
        raise UsageError.at(where, f"{spelling} is not a known task", f"Choose one of {', '.join(tasks)}")
    return tasks[name]


def _read_task(path: Path) -> Task:
    remedy = "Correct it, following docs/data-sets.md"
    try:
        own = {key.lower(): value for key, value in tomllib.loads(read_text(path)).items()}
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError.at(path, f"is not valid TOML ({error})", remedy) from None
    base = {}
    if "based_on" in own:
        # With the spacing, a user's task would no longer equal its copies in files that were stored without.
        challenge_only = {"name", "converts_to", "accepts_submissions", "challenge", "radiomics_spacing"}
        base = _builtin_task(str(own.pop("based_on")), path).model_dump(exclude=challenge_only)
    content = base | {"name": "-".join(re.findall("[A-Za-z0-9]+", path.stem)) or "own"} | own
    if isinstance(labels := own.get("labels"), dict) and len(set(map(region_name, labels))) < len(labels):
        raise InputError.at(path, f"has one tissue twice among {listing(labels)}", remedy)
    task = validated(Task, _with_usual_names(content, base.get("labels", {})), path, remedy)
    if task.name in builtin_tasks() and task.reference is task:
        raise InputError.at(path, f"differs from the built-in {task.name}", "Give it another name")
    return task


def _with_usual_names(content: dict[str, Any], inherited_tissues: dict[str, int]) -> dict[str, Any]:
    """Spell a user's tissues and regions as the built-in tasks do, so that they merge by name."""
    usual = {name: name for task in builtin_tasks().values() for name in task.all_regions}
    usual |= {region_name(name): name for name in inherited_tissues}

    def spelt(name: object) -> object:
        return usual.get(region_name(name), name) if isinstance(name, str) else name

    labels, regions = content.get("labels"), content.get("regions", {})
    if not isinstance(labels, dict) or not isinstance(regions, dict):
        return content  # validation tells what is wrong
    return content | {
        "labels": {spelt(name): number for name, number in labels.items() if number != 0},
        "regions": {
            spelt(name): list(map(spelt, tissues)) if isinstance(tissues, list | tuple) else tissues
            for name, tissues in regions.items()
        },
    }
