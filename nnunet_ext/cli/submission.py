"""The `submit` subcommands."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from nnunet_ext.cli.options import Mirrors, OutputFolder, Predictions, TaskName
from nnunet_ext.cli.output import counted, print_problems

commands = Typer(help="Package masks or models for a BraTS challenge.", no_args_is_help=True)


@commands.command("zip")
def submit_zip(
    predictions: Predictions,
    task: TaskName,
    images: Annotated[Path, Option(metavar="SRC", help="The challenge's scans. Each needs a mask.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.zip", help="Archive to write.")],
) -> None:
    """Write a validation archive, or nothing if a mask is wrong."""
    from nnunet_ext import submission

    archive = submission.submit_zip(predictions, images, task, output)
    print(f"Wrote {counted(len(archive.cases), 'mask')} to {archive.path}.")


@commands.command("check")
def submit_check(
    archive: Annotated[Path, Argument(metavar="FILE", help="A zip or tar file, from any tool.")],
    task: TaskName,
    images: Annotated[
        Path | None,
        Option(metavar="SRC", help="The challenge's scans, to find missing cases and wrong grids."),
    ] = None,
) -> None:
    """List every fault of an archive, offline."""
    from nnunet_ext import submission

    result = submission.submit_check(archive, task, images)
    print_problems(result.problems)
    sound, faults = counted(len(result.sound_masks), "sound mask"), counted(len(result.problems), "fault")
    print(f"{archive} has {sound} and {faults}.")
    if images is None:
        print("Pass --images to check for missing cases and for each case's grid too.")
    raise Exit(1 if result.problems else 0)


@commands.command("container")
def submit_container(
    pipeline: Annotated[Path, Argument(metavar="PIPELINE", help="From fit or export, or a model's folder.")],
    output: OutputFolder = Path("container"),
    image: Annotated[str, Option(metavar="TAG", help="Its name when pushed.")] = "nnunet-ext-model:latest",
    author: Annotated[list[str] | None, Option(metavar="NAME", help="For mlcube.yaml. Repeatable.")] = None,
    mirrors: Mirrors = 2,
) -> None:
    """Write the build folder of a container for a test phase."""
    from nnunet_ext import submission

    submission.submit_container(pipeline, output, image=image, authors=author or [], mirrors=mirrors)
    print(f"Next: {shlex.join(['docker', 'build', '-t', image, str(output)])}")
