"""The steps that a recipe makes of its inputs."""

import logging
import math
from pathlib import Path
from typing import Any

from nnunet_ext.folds import FOLD_COUNT
from nnunet_ext.nnunet.model_directory import ModelDirectory
from nnunet_ext.study import layout
from nnunet_ext.study.inputs import Inputs
from nnunet_ext.study.layout import TEST, UNLABELLED
from nnunet_ext.study.recipe import FITTED, PARAMETERS, Recipe
from nnunet_ext.study.steps import Graph, Step

log = logging.getLogger(__name__)

# For the estimate of disk space, which is rough.
_CHECKPOINT_BYTES_A_PARAMETER = 2 * 3 * 4  # two checkpoints, of weights and two moments, as float32
_PREPROCESSED_SHARE, _OUT_OF_FOLD_SHARE, _MASK_SHARE = 2.0, 0.1, 0.01  # of the scans' own size


def build_steps(recipe: Recipe, inputs: Inputs) -> list[Step]:
    chain = _Chain(recipe, inputs)
    data = chain.convert_and_split()
    # Before training, so that a fault in them shows at once.
    externals = {name: chain.convert_external(name, data) for name in inputs.external}
    plan = chain.plan(data)
    folds = {
        name: [chain.train(name, fold, plan) for fold in range(recipe.folds)] for name in recipe.networks
    }
    pipelines = {name: chain.export(name, folds[name]) for name in recipe.networks}
    if recipe.fit:
        pipelines[FITTED] = chain.fit([data, *(fold for steps in folds.values() for fold in steps)])

    main, reported = recipe.main_method, list(pipelines.values())
    if recipe.test_fraction:
        reported += [chain.test(method, [data, pipelines[method]]) for method in recipe.methods]
    reported += [chain.test_externally(name, [step, pipelines[main]]) for name, step in externals.items()]
    if recipe.measure_cost:
        reported += [chain.measure(name, [data, pipelines[name]]) for name in recipe.networks]
    chain.segment_unlabelled(pipelines[main])
    chain.report([data, *reported])
    return list(chain.steps.values())


class _Chain(Graph):
    """Each method adds steps, and returns the name of the last."""

    def __init__(self, recipe: Recipe, inputs: Inputs) -> None:
        super().__init__()
        self.recipe, self.inputs = recipe, inputs
        self.dataset = layout.dataset_name(inputs.task)
        self.raw = layout.raw(self.dataset)
        self.asked_task = inputs.asked_task and inputs.asked_task.model_dump(mode="json")

    def convert_and_split(self) -> str:
        cohort = self.inputs.labelled
        settings = self.recipe.model_dump(include={"regions", "test_fraction", "preset"})
        step = Step(
            name="convert-and-split",
            action="nnunet_ext.study.preparing:convert_and_split",
            arguments={"sources": cohort.sources, "task": self.asked_task, **settings},
            output=self.raw,
            bytes=cohort.bytes,
        )
        # Not its scoring, which may change without a new training.
        task = self.inputs.task.model_dump(include={"name", "sequences", "labels", "regions"})
        return self.add(step, [cohort.content, settings, task])

    def convert_external(self, name: str, data: str) -> str:
        cohort = self.inputs.external[name]
        step = Step(
            name=f"convert.{name}",
            action="nnunet_ext.study.preparing:convert_external",
            arguments={
                "cohort": name,
                "sources": cohort.sources,
                "task": self.asked_task or self.inputs.task.model_dump(mode="json"),
                "dataset": self.dataset,
                "exclusions": list(self.inputs.exclusions),
            },
            needs=(data,),
            output=layout.external(name),
            proof=layout.overlap(name),
            bytes=cohort.bytes,
        )
        return self.add(step, [cohort.content, sorted(self.inputs.exclusions.values())])

    def plan(self, data: str) -> str:
        step = Step(
            name="plan-and-preprocess",
            action="nnunet_ext.study.preparing:plan_and_preprocess",
            arguments={"dataset": self.dataset},
            needs=(data,),
            output=f"nnUNet_preprocessed/{self.dataset}",
            bytes=round(self._training_bytes * _PREPROCESSED_SHARE),
        )
        return self.add(step)

    def train(self, network: str, fold: int, plan: str) -> str:
        settings, model = self.recipe.settings_of(network), self._model(network)
        path, digest = self.inputs.weights.get(network, (None, None))
        step = Step(
            name=f"train.{network}.fold-{fold}",
            action="nnunet_ext.study.modelling:train",
            arguments={
                "dataset": self.dataset,
                "network": network,
                "fold": fold,
                **settings,
                "init_from": path,
            },
            needs=(plan,),
            output=model,
            proof=ModelDirectory(Path(model)).get_checkpoint_path(fold).as_posix(),
            bytes=round(
                self._parameters(network) * _CHECKPOINT_BYTES_A_PARAMETER
                + self._training_bytes * _OUT_OF_FOLD_SHARE / FOLD_COUNT
            ),
            gpu=True,
            is_precious=True,
            trains=True,
        )
        # The folds share a folder, so they share a key too, and go out of date together.
        return self.add(step, settings | {"init_from": digest})

    def export(self, network: str, folds: list[str]) -> str:
        arguments = {"model": self._model(network), "folds": self.recipe.folds, "vote": self.recipe.vote}
        return self._pipeline(f"export.{network}", "export", arguments, folds, network)

    def fit(self, needs: list[str]) -> str:
        models, task = list(map(self._model, self.recipe.networks)), self.inputs.task.model_dump(mode="json")
        arguments = {"models": models, "preset": self.recipe.preset, "task": task}
        return self._pipeline("fit", "fit", arguments, needs, FITTED)

    def test(self, method: str, needs: list[str]) -> str:
        share = self.recipe.test_fraction
        cases, size = math.ceil(len(self.inputs.labelled) * share), self.inputs.labelled.bytes * share
        images, masks = f"{self.raw}/imagesTs", f"{self.raw}/labelsTs"
        predicted = self.add(self._prediction(TEST, method, images, needs, cases, size, only_if=masks))
        return self._evaluate(TEST, method, images, masks, predicted)

    def test_externally(self, name: str, needs: list[str]) -> str:
        cohort, method = self.inputs.external[name], self.recipe.main_method
        scans = layout.external_scans(name)
        predicted = self.add(self._prediction(name, method, scans, needs, len(cohort), cohort.bytes, scans))
        return self._evaluate(name, method, scans, scans, predicted)

    def measure(self, network: str, needs: list[str]) -> str:
        step = Step(
            name=f"measure.{network}",
            action="nnunet_ext.study.modelling:measure",
            arguments={"network": network, "images": f"{self.raw}/imagesTr", "mirrors": self.recipe.mirrors},
            needs=tuple(needs),
            output=layout.cost(network),
            gpu=True,
        )
        return self.add(step)

    def segment_unlabelled(self, pipeline: str) -> None:
        if not (cohort := self.inputs.unlabelled):
            return
        task, method = self.inputs.task, self.recipe.main_method
        step = self._prediction(UNLABELLED, method, cohort.sources[0], [pipeline], len(cohort), cohort.bytes)
        predicted = self.add(step, [cohort.content, self.recipe.mirrors])
        if task.accepts_submissions and all(map(task.patient, cohort.content)):
            packing = Step(
                name="submit",
                action="nnunet_ext.study.scoring:pack",
                arguments={"predictions": step.output, "images": cohort.sources[0], "task": task.name},
                needs=(predicted,),
                output=layout.SUBMISSION,
                bytes=step.bytes,
            )
            self.add(packing, identity=task.name)
        elif task.accepts_submissions:
            log.warning("No archive will be packed, as not every unlabelled case is of %s.", task.name)

    def report(self, needs: list[str]) -> str:
        step = Step(
            name="report",
            action="nnunet_ext.study.reporting:report",
            arguments={
                "recipe": self.recipe.model_dump(mode="json", exclude_unset=True),
                "external": list(self.inputs.external),
                "caveats": self.inputs.caveats,
            },
            needs=tuple(needs),
            output=layout.TABLES,
            proof=layout.RESULTS,
        )
        return self.add(step)

    def _pipeline(
        self, name: str, action: str, arguments: dict[str, Any], needs: list[str], method: str
    ) -> str:
        networks = self.recipe.networks if method == FITTED else [method]
        step = Step(
            name=name,
            action=f"nnunet_ext.study.modelling:{action}",
            arguments=arguments | {"output": layout.pipeline(method)},
            needs=tuple(needs),
            output=layout.pipeline(method),
            bytes=round(sum(map(self._parameters, networks)) * 4 * self.recipe.folds),
            is_precious=True,
        )
        return self.add(step)

    def _prediction(
        self,
        cohort: str,
        method: str,
        source: str,
        needs: list[str],
        cases: int,
        scan_bytes: float,
        only_if: str | None = None,
    ) -> Step:
        return Step(
            name=f"predict.{cohort}.{method}",
            action="nnunet_ext.study.modelling:predict",
            arguments={
                "source": source,
                "cohort": cohort,
                "method": method,
                "mirrors": self.recipe.mirrors,
            },
            needs=tuple(needs),
            output=layout.predictions(cohort, method),
            only_if=only_if,
            bytes=round(scan_bytes * _MASK_SHARE),
            gpu=True,
            cases=cases,
            is_precious=True,
        )

    def _evaluate(self, cohort: str, method: str, images: str, masks: str, predicted: str) -> str:
        task = self.inputs.task.model_dump(mode="json")
        step = Step(
            name=f"evaluate.{cohort}.{method}",
            action="nnunet_ext.study.scoring:score",
            arguments={"cohort": cohort, "method": method, "images": images, "masks": masks, "task": task},
            needs=(predicted,),
            output=layout.evaluation(cohort, method),
            only_if=masks,
        )
        return self.add(step)

    def _model(self, network: str) -> str:
        return layout.model(self.dataset, self.recipe.networks[network].trainer, network)

    def _parameters(self, network: str) -> float:
        width: float = self.recipe.settings_of(network).get("width", 1)
        return PARAMETERS.get(self.recipe.networks[network].trainer, max(PARAMETERS.values())) * width**2

    @property
    def _training_bytes(self) -> float:
        return self.inputs.labelled.bytes * (1 - self.recipe.test_fraction)
