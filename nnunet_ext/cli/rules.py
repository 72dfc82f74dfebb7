"""Subcommands that fit and apply post-processing."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option, Typer

from nnunet_ext.cli.options import OutputFolder, Predictions, References, SourceTask, TaskName
from nnunet_ext.cli.output import counted, finish

commands = Typer()


@commands.command()
def fit_rules(
    predictions: Predictions,
    references: References,
    task: TaskName,
    output: Annotated[Path, Option("--output", "-o", metavar="RULES.json", help="File to write.")],
    images: Annotated[Path | None, Option(metavar="SRC", help="The scans, for rules by subtype.")] = None,
    preset: Annotated[
        Literal["default", "paper"], Option(help="The paper's method keeps every rule, helpful or not.")
    ] = "default",
    source_task: SourceTask = None,
) -> None:
    """Fit post-processing rules on out-of-fold masks.

    PRED may be a trained model's folder, whose folds' validation masks are then used.
    """
    from nnunet_ext import postprocessing

    fit = postprocessing.fit_rules(
        predictions, references, task, output, images=images, preset=preset, source_task=source_task
    )
    evidence = fit.evidence
    print(
        f"Mean lesion-wise Dice on {counted(evidence.cases, 'case')}: {evidence.unprocessed:.4f} "
        f"unprocessed, {evidence.held_out:.4f} with rules fitted on the other patients."
    )
    print(*fit.rules.sentences(), sep="\n")
    if images and not fit.rules.needs_images:
        print("No subtype has a rule of its own, so postprocess needs no images.")
    print(f"Wrote {output}. Open {postprocessing.report_beside(output)} for more.")
    finish(fit.problems)


@commands.command()
def postprocess(
    predictions: Predictions,
    output: OutputFolder,
    rules: Annotated[Path, Option(metavar="RULES.json", help="From fit-rules.")],
    images: Annotated[
        Path | None, Option(metavar="SRC", help="The scans, if the rules go by subtype.")
    ] = None,
) -> None:
    """Apply post-processing rules to masks."""
    from nnunet_ext import postprocessing

    result = postprocessing.postprocess(predictions, output, rules, images=images)
    removed = sum(removal.components for changes in result.changes.values() for removal in changes.removals)
    redefined = sum(bool(changes.redefined) for changes in result.changes.values())
    print(
        f"{output} holds {counted(len(result.changes), 'mask')} ({len(result.up_to_date):,} already up to "
        f"date), less {counted(removed, 'component')}, with a tissue redefined in {redefined:,}."
    )
    finish(result.problems)
