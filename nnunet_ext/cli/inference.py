"""Subcommands that run trained models."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from nnunet_ext.cli.options import Mirrors, OutputFolder, Resample, Workdir
from nnunet_ext.cli.output import counted, finish, print_ablation
from nnunet_ext.errors import UsageError, listing

if TYPE_CHECKING:
    from nnunet_ext.inference import Predictions

commands = Typer()

Models = Annotated[list[Path], Option("--model", "-m", metavar="MODEL...", help="nnU-Net model folders.")]
# An option takes one word, so in `-m A B` the later ones arrive as arguments.
MoreModels = Annotated[list[Path] | None, Argument(hidden=True, metavar="MODEL")]
PipelineFolder = Annotated[Path, Option("--output", "-o", metavar="PIPELINE", help="Folder to write.")]
Folds = Annotated[str | None, Option(metavar="0,1", help="Default: all finished folds.")]
Weights = Annotated[str | None, Option(metavar="2,1", help="One for each member. Default: equal.")]
Vote = Annotated[bool, Option("--vote", help="Take each tissue by majority, not by mean probability.")]
ModelTask = Annotated[
    str | None, Option("--task", metavar="TASK", help="A name or TOML file. Default: what the labels tell.")
]
Probabilities = Annotated[bool, Option("--probabilities", help="Also write them, as NIfTI.")]


@commands.command()
def fit(
    models: Models,
    output: PipelineFolder,
    more_models: MoreModels = None,
    preset: Annotated[
        Literal["default", "paper"], Option(case_sensitive=False, help="paper is the authors' exact method.")
    ] = "default",
    task: ModelTask = None,
    images: Annotated[
        Path | None, Option(metavar="SRC", help="The labelled training cases. Default: the raw data set.")
    ] = None,
    workdir: Workdir = None,
) -> None:
    """Fit weights, subtypes and rules on out-of-fold results."""
    from nnunet_ext import inference
    from nnunet_ext.compatibility import require_supported_versions

    require_supported_versions()
    result = inference.fit(
        _in_order(models, more_models), output, preset=preset, task=task, images=images, workdir=workdir
    )
    print_ablation(result.ablation)
    print(f"Weights: {', '.join(f'{name} {weight:.2f}' for name, weight in result.weights.items())}.")
    print(*result.rules.sentences(), sep="\n")
    print(f"Open {output / 'report.html'} for more. Next: nnunet-ext predict SRC -o OUT -m {output}")
    finish(result.problems)


@commands.command()
def export(
    models: Models,
    output: PipelineFolder,
    more_models: MoreModels = None,
    folds: Folds = None,
    weights: Weights = None,
    vote: Vote = False,
    rules: Annotated[Path | None, Option(metavar="RULES.json", help="From fit-rules.")] = None,
    task: ModelTask = None,
) -> None:
    """Write a pipeline with weights and rules that you give."""
    from nnunet_ext import inference
    from nnunet_ext.compatibility import require_supported_versions

    require_supported_versions()
    inference.export_pipeline(
        _in_order(models, more_models),
        output,
        folds=_words(folds),
        weights=_numbers(weights),
        vote=vote,
        rules=rules,
        task=task,
    )
    print(f"Next: nnunet-ext predict SRC -o OUT -m {output}")


@commands.command()
def predict(
    source: Annotated[Path, Argument(metavar="SRC", help="A folder of cases, or a table of paths.")],
    output: OutputFolder,
    models: Annotated[
        list[Path],
        Option("--model", "-m", metavar="MODEL...", help="nnU-Net model folders, or one pipeline."),
    ],
    more_models: MoreModels = None,
    folds: Folds = None,
    weights: Weights = None,
    vote: Vote = False,
    mirrors: Mirrors = 2,
    device: Annotated[
        str, Option(metavar="auto|cpu|cuda:N", help="auto takes a GPU if there is one.")
    ] = "auto",
    precision: Annotated[
        Literal["auto", "float32"],
        Option(case_sensitive=False, help="auto takes 16 bits where that is faster."),
    ] = "auto",
    task: ModelTask = None,
    resample: Resample = False,
    allow_skull: Annotated[
        bool, Option("--allow-skull", help="Even for a model of stripped brains.")
    ] = False,
    probabilities: Probabilities = False,
    overlays: Annotated[bool, Option("--overlays", help="Also write a picture of each case.")] = False,
) -> None:
    """Segment scans with a model, an ensemble or a pipeline."""
    from nnunet_ext import inference
    from nnunet_ext.compatibility import require_supported_versions

    require_supported_versions()
    result = inference.predict(
        source,
        output,
        _in_order(models, more_models),
        folds=_words(folds),
        weights=_numbers(weights),
        vote=vote,
        mirrors=mirrors,
        device=device,
        precision=precision,
        task=task,
        resample=resample,
        allow_skull=allow_skull,
        probabilities=probabilities,
        overlays=overlays,
    )
    _report(result)


@commands.command()
def ensemble(
    folders: Annotated[list[Path], Argument(metavar="DIR", help="Predictions with saved probabilities.")],
    output: OutputFolder,
    weights: Weights = None,
    vote: Vote = False,
    task: ModelTask = None,
    probabilities: Probabilities = False,
) -> None:
    """Combine folders from nnUNetv2_predict or predict."""
    from nnunet_ext import inference

    _report(
        inference.ensemble(
            folders, output, weights=_numbers(weights), vote=vote, task=task, probabilities=probabilities
        )
    )


def _report(result: "Predictions") -> None:
    reused = f" ({len(result.reused):,} already up to date)" if result.reused else ""
    print(f"{result.folder} has {counted(len(result.cases), 'mask')}{reused}, and volumes.csv.")
    if flagged := [f"{case} ({', '.join(row.flags)})" for case, row in result.cases.items() if row.flags]:
        print(f"Look at: {listing(flagged)}.")
    finish(result.problems)


def _in_order(models: list[Path], more: list[Path] | None) -> list[Path]:
    """Weights go by position, and the order of `-m A B -m C` is lost in parsing."""
    if more and len(models) > 1:
        raise UsageError.at("-m", "is both repeated and followed by several models", "Write -m A B C")
    return models + (more or [])


def _words(text: str | None) -> list[str] | None:
    return None if text is None else re.findall(r"[^,;\s]+", text)


def _numbers(text: str | None) -> list[float] | None:
    try:
        return None if (words := _words(text)) is None else list(map(float, words))
    except ValueError:
        raise UsageError.at(
            "--weights", f"are {text}", "Give numbers with commas between, as in 2,1"
        ) from None
