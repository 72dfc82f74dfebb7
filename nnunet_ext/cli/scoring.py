"""Subcommands that score masks."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from nnunet_ext.cli.options import OutputFolder, Predictions, References, SourceTask, TaskName
from nnunet_ext.cli.output import counted, finish, print_means

commands = Typer()


@commands.command()
def evaluate(
    predictions: Predictions,
    references: References,
    task: TaskName,
    output: OutputFolder,
    images: Annotated[Path | None, Option(metavar="SRC", help="The scans, to show the worst cases.")] = None,
    only_predicted: Annotated[
        bool,
        Option("--only-predicted", help="Skip references without a prediction, which else score worst."),
    ] = False,
    source_task: SourceTask = None,
) -> None:
    """Score masks as the BraTS leaderboards do."""
    from nnunet_ext import evaluation

    result = evaluation.evaluate(
        predictions,
        references,
        task,
        output,
        images=images,
        only_predicted=only_predicted,
        source_task=source_task,
    )
    print(f"Mean scores on {counted(len(result.scores), 'case')}:")
    print_means(result)
    print(f"Open {output / 'report.html'} for more.")
    finish(result.problems)


@commands.command()
def compare(
    evaluations: Annotated[
        list[Path], Argument(metavar="EVAL", help="Folders from evaluate, the baseline first.")
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="OUT", help="Folder for the table as Markdown, CSV and LaTeX."),
    ] = None,
    by_patient: Annotated[bool, Option("--by-patient", help="Average each patient's cases first.")] = False,
) -> None:
    """Test evaluations of the same cases against a baseline."""
    from nnunet_ext import evaluation

    print(evaluation.compare(evaluations, output, by_patient=by_patient).markdown(), end="")
