"""An ensemble, and the folder that holds all that predicting with it needs."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat
from safetensors.torch import save

from nnunet_ext.cohorts import Sources, as_list
from nnunet_ext.errors import InputError, UsageError
from nnunet_ext.inference.combination import common_channels, normalised
from nnunet_ext.inference.meaning import Channels, task_of_models
from nnunet_ext.inference.models import Folds, Model, chosen_folds, distinct_tensors
from nnunet_ext.io.hashing import hash_content
from nnunet_ext.io.output_directory import stage_directory
from nnunet_ext.nnunet.model_directory import ModelDirectory
from nnunet_ext.postprocessing import Rules
from nnunet_ext.storage import (
    PathLike,
    Record,
    StoredRecord,
    read_json,
    validated,
    write_json,
)
from nnunet_ext.tasks import Task, TaskLike, get_task

PIPELINE, RULES, MEMBERS, REPORT, ABLATION = (
    "pipeline.json",
    "rules.json",
    "members",
    "report.html",
    "ablation.csv",
)

_Name = Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]


class _Member(Record):
    name: _Name
    weight: PositiveFloat
    trainer: str
    configuration: str
    mirror_axes: tuple[Annotated[int, Field(ge=0, le=2)], ...]
    stored_as: Annotated[str, Field(pattern="^[LRPAIS]{3}$")] | None = None
    folds: Annotated[list[_Name], Field(min_length=1)]
    sha256: dict[str, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = {}
    """Of each fold's weight file. Pipelines from before 0.4.0 have none."""


class _Manifest(StoredRecord):
    task: str | Task
    members: Annotated[list[_Member], Field(min_length=1)]
    vote: bool
    has_rules: bool


@dataclass(frozen=True)
class Pipeline:
    task: Task
    models: list[Model]
    shares: list[float]
    vote: bool = False
    rules: Rules | None = None

    @classmethod
    def of(
        cls,
        models: Sources,
        *,
        folds: Folds = None,
        weights: Sequence[float] | None = None,
        vote: bool = False,
        task: TaskLike | None = None,
    ) -> "Pipeline":
        """From one pipeline folder, or from nnU-Net model folders. A model with the weight 0 is left out."""
        folders = list(map(Path, as_list(models)))
        if not folders:
            raise UsageError.at("-m", "names no model", "Give a model's folder, or a pipeline")
        if stored := [folder for folder in folders if (folder / PIPELINE).is_file()]:
            if len(folders) > 1 or weights is not None or vote or task is not None:
                remedy = "Give it alone, without other models, --weights, --vote or --task"
                raise UsageError.at(stored[0], "is a pipeline, which has its own members and weights", remedy)
            return cls._read(stored[0], folds)
        shares = normalised(weights, len(folders))
        read = [Model.read(folder, folds) for folder, share in zip(folders, shares, strict=True) if share]
        task = task_of_models([model.description for model in read], task)
        return cls(task, read, list(filter(None, shares)), vote)

    @classmethod
    def _read(cls, folder: Path, folds: Folds) -> "Pipeline":
        path = folder / PIPELINE
        manifest = validated(_Manifest, read_json(path), path, "Copy the pipeline again, or fit it again")
        models = []
        for member in manifest.members:
            home = folder / MEMBERS / member.name
            files = {fold: ModelDirectory(home).get_safetensors_path(fold) for fold in member.folds}
            chosen = chosen_folds(files, member.folds if folds is None else folds, home)
            models.append(
                Model(
                    home,
                    member.trainer,
                    member.configuration,
                    member.mirror_axes,
                    chosen,
                    member.stored_as,
                    member.sha256,
                )
            )
        shares = normalised([member.weight for member in manifest.members], len(models))
        rules = Rules.read(folder / RULES) if manifest.has_rules else None
        return cls(get_task(manifest.task), models, shares, manifest.vote).with_rules(rules)

    def with_rules(self, rules: Rules | None) -> "Pipeline":
        if rules and (task := get_task(rules.task)).labels != self.task.labels:
            cause = f"are for {task.name}, whose labels are not those of {self.task.name}"
            raise InputError.at("the rules", cause, "Fit them on these models' masks")
        return replace(self, rules=rules)

    @property
    def sequences(self) -> tuple[str, ...]:
        """All that a case needs, starting with the first model's in its order."""
        needed = [sequence for model in self.models for sequence in model.dataset.sequences]
        return tuple(
            dict.fromkeys([*needed, *(self.task.sequences if self.rules and self.rules.needs_images else ())])
        )

    def channels(self) -> tuple[list[Channels], Channels]:
        """Each model's, and those in which they are combined."""
        own = [Channels.recorded_in(model.description, self.task) for model in self.models]
        return own, common_channels([(model.folder, c) for model, c in zip(self.models, own, strict=True)])

    def write_into(self, folder: Path) -> None:
        members = []
        for name, model, share in zip(member_names(self.models), self.models, self.shares, strict=True):
            home = folder / MEMBERS / name
            home.mkdir(parents=True)
            for path in (model.directory.plans_path, model.description):
                shutil.copyfile(path, home / path.name)
            network, digests = model.build_network(), {}
            for fold in model.weight_files:
                model.load_fold(network, fold)
                tensors = {key: tensor.contiguous() for key, tensor in distinct_tensors(network).items()}
                content = save(tensors)
                ModelDirectory(home).get_safetensors_path(fold).write_bytes(content)
                digests[fold] = hash_content(content)
            members.append(
                _Member(
                    name=name,
                    weight=share,
                    trainer=model.trainer,
                    configuration=model.configuration_name,
                    mirror_axes=model.mirror_axes,
                    stored_as=model.stored_as,
                    folds=list(model.weight_files),
                    sha256=digests,
                )
            )
        if self.rules:
            write_json(folder / RULES, self.rules)
        manifest = _Manifest(
            task=self.task.reference, members=members, vote=self.vote, has_rules=bool(self.rules)
        )
        write_json(folder / PIPELINE, manifest)


def member_names(models: Sequence[Model]) -> list[str]:
    """Short and distinct, such as `MedNeXt` or `nnU-Net`."""
    names = [model.trainer.removeprefix("nnUNetTrainer").lstrip("_") or "nnU-Net" for model in models]
    return [f"{name}-{place}" if names.count(name) > 1 else name for place, name in enumerate(names, start=1)]


def export_pipeline(
    models: Sources,
    output: PathLike,
    *,
    folds: Folds = None,
    weights: Sequence[float] | None = None,
    vote: bool = False,
    rules: Rules | PathLike | None = None,
    task: TaskLike | None = None,
) -> Path:
    """Write a pipeline folder from given weights and rules, where `fit` would fit them."""
    pipeline = Pipeline.of(models, folds=folds, weights=weights, vote=vote, task=task)
    if rules is not None:
        pipeline = pipeline.with_rules(rules if isinstance(rules, Rules) else Rules.read(rules))
    pipeline.channels()
    with stage_directory(Path(output)) as scratch:
        pipeline.write_into(scratch)
    return Path(output)
