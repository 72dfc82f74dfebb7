"""The rules file."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from nnunet_ext.errors import InputError, UsageError, listing
from nnunet_ext.names import region_name
from nnunet_ext.postprocessing.subtypes import Subtypes
from nnunet_ext.storage import PathLike, Record, read_json, validated
from nnunet_ext.tasks import Task, get_task

# What is this large is no speck, and its removal is told.
LARGE_MM3 = 1000
_NO_CHANGE = "changes nothing"


class Limits(NamedTuple):
    """A rule in numbers. Each tuple is indexed by label number."""

    sizes: tuple[float, ...]
    shares: tuple[float, ...]
    targets: tuple[int, ...]
    in_voxels: bool
    leave_holes: bool


class Redefinition(Record):
    below_share: Annotated[float, Field(ge=0, le=1)]
    """Of all the mask's labelled voxels."""
    becomes: str


class Rule(Record):
    """First small components go, then rare tissues are redefined. A tissue that is not listed stays."""

    min_component_mm3: dict[str, NonNegativeFloat] = {}
    min_component_voxels: dict[str, NonNegativeFloat] | None = None
    leave_holes: bool = False
    """A removed component becomes background, whatever surrounds it."""
    redefine: dict[str, Redefinition] = {}

    @model_validator(mode="after")
    def _check_unit(self) -> Self:
        if self.min_component_mm3 and self.min_component_voxels:
            raise ValueError("give sizes in mm3 or in voxels, not both")
        return self

    @staticmethod
    def of(limits: Limits, task: Task) -> "Rule":
        tissues = {number: tissue for tissue, number in task.labels.items()}
        sizes = {tissue: limits.sizes[number] for number, tissue in tissues.items()}
        return Rule(
            min_component_mm3={} if limits.in_voxels else sizes,
            min_component_voxels=sizes if limits.in_voxels else None,
            leave_holes=limits.leave_holes,
            redefine={
                tissue: Redefinition(below_share=share, becomes=tissues[limits.targets[number]])
                for number, tissue in tissues.items()
                if (share := limits.shares[number])
            },
        )

    def limits(self, task: Task, source: Path | str = "rules") -> Limits:
        """`source` names the rule in errors."""
        known = {region_name(tissue): number for tissue, number in task.labels.items()}

        def numbers(tissues: Iterable[str]) -> list[int]:
            names = list(map(region_name, tissues))
            if len(set(names)) < len(names) or not set(names) <= known.keys():
                remedy = f"Give at most one entry for each of {listing(task.labels)}"
                raise InputError.at(source, f"names the tissues {listing(tissues)}", remedy)
            return [known[name] for name in names]

        given = self.min_component_voxels or self.min_component_mm3
        sizes = dict(zip(numbers(given), given.values(), strict=True))
        changes = dict(zip(numbers(self.redefine), self.redefine.values(), strict=True))
        labels = range(task.label_count)
        return Limits(
            sizes=tuple(sizes.get(n, 0) for n in labels),
            shares=tuple(changes[n].below_share if n in changes else 0 for n in labels),
            targets=tuple(numbers([changes[n].becomes])[0] if n in changes else n for n in labels),
            in_voxels=bool(self.min_component_voxels),
            leave_holes=self.leave_holes,
        )

    def describe(self) -> str:
        """What it does, to follow "It" in a sentence."""
        unit = "voxels" if self.min_component_voxels else "mm³"
        sizes = self.min_component_voxels or self.min_component_mm3
        small = ", ".join(f"{tissue} under {size:,g} {unit}" for tissue, size in sizes.items() if size)
        steps = [f"removes components of {small}{', leaving holes' * self.leave_holes}"] if small else []
        steps += [
            f"turns {tissue} into {change.becomes} if it is under {100 * change.below_share:g}% of the tumour"
            for tissue, change in self.redefine.items()
        ]
        return "; then ".join(steps) or _NO_CHANGE


class Evidence(Record):
    """Mean scores over the fit's cases, each case cleaned by rules that were fitted without its patient."""

    metric: str
    cases: int
    unprocessed: float
    held_out: float


class _Header(Record):
    format_version: Literal[2] = 2
    task: str | Task


class Rules(Rule, _Header):
    """The global rule, which cleans every mask that no subtype's own rule is for."""

    evidence: Evidence | None = None
    subtype_rules: dict[NonNegativeInt, Rule] = {}
    subtypes: Subtypes | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, content: Any) -> Any:
        """Version 2 only added keys, whose defaults clean as version 1 did."""
        is_old = isinstance(content, dict) and content.get("format_version") == 1
        return content | {"format_version": 2} if is_old else content

    @model_validator(mode="after")
    def _check_subtypes(self) -> Self:
        count = self.subtypes.count if self.subtypes else 0
        if unknown := [subtype for subtype in self.subtype_rules if subtype >= count]:
            raise ValueError(f"subtype_rules has {listing(unknown)}, but there are {count} subtypes, from 0")
        return self

    @classmethod
    def read(cls, path: PathLike) -> Self:
        path = Path(path)
        rules = validated(cls, read_json(path), path, "Correct it, or write it with `nnunet-ext fit-rules`")
        rules.check_tissues(path)
        return rules

    def check_tissues(self, source: Path | str = "rules") -> None:
        try:
            task = get_task(self.task)
        except UsageError as error:  # it would blame the option --task
            raise InputError(*(replace(problem, where=source) for problem in error.problems)) from None
        for rule in (self, *self.subtype_rules.values()):
            rule.limits(task, source)

    @property
    def needs_images(self) -> bool:
        return bool(self.subtype_rules)

    def sentences(self) -> list[str]:
        """What all the rules do, and then the cautions."""
        own = (f"That of subtype {n} {rule.describe()}." for n, rule in self.subtype_rules.items())
        return [f"The global rule {self.describe()}.", *own, *self.cautions()]

    def cautions(self) -> Iterator[str]:
        rules = [self, *self.subtype_rules.values()]
        sizes = [size for rule in rules for size in rule.min_component_mm3.values()]
        if max(sizes, default=0) >= LARGE_MM3:
            yield "Sizes of a millilitre or more also remove any true tumour that is as small."
        is_untested = self.evidence and self.evidence.held_out == self.evidence.unprocessed
        if is_untested and any(rule.describe() != _NO_CHANGE for rule in rules):
            yield "The held-out scores come from fits on fewer cases, and show no effect of this. Add cases."

    def rule_for(self, subtype: int | None) -> Rule:
        return self if subtype is None else self.subtype_rules.get(subtype, self)
