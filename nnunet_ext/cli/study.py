"""Subcommands that run the whole chain."""

from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.filesize import decimal
from typer import Argument, Exit, Option, Typer

from nnunet_ext.cli.output import counted, finish, print_means, print_problems
from nnunet_ext.errors import UsageError

if TYPE_CHECKING:
    from nnunet_ext.study import Study

commands = Typer()

_Paths = list[Path] | None
_Texts = list[str] | None


def _repeatable(metavar: str, meaning: str) -> Any:
    return Option(metavar=metavar, help=f"{meaning}. Repeatable.")


@commands.command()
def demo(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where its files go.")] = Path("nnunet-ext-demo"),
) -> None:
    """Run a tiny study of made-up scans, on a CPU."""
    from nnunet_ext.study import demonstration

    result = demonstration.demo(folder)
    print(f"\n{result.study.results}")
    print(f"The ensemble's mean scores on {counted(len(result.evaluation.scores), 'held-out scan')}:")
    print_means(result.evaluation)
    print(f"\nThe files are in {result.folder}:")
    for name, meaning in demonstration.OUTPUTS.items():
        print(f"  {name:<16}{meaning}")


@commands.command()
def study(
    sources: Annotated[_Paths, Argument(metavar="SRC", help="Labelled cases to train and test on.")] = None,
    recipe: Annotated[
        str | None, Option(metavar="R", help="quick, cpu, multi-encoder, subtype-ensemble, or a TOML file.")
    ] = None,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Its folder.")] = Path("study"),
    task: Annotated[
        str | None, Option("--task", metavar="TASK", help="A name or a TOML file, where IDs do not tell.")
    ] = None,
    external: Annotated[_Paths, _repeatable("SRC", "Another labelled cohort to test on")] = None,
    exclude_overlap: Annotated[_Paths, _repeatable("FILE", "A table of patients to drop from those")] = None,
    unlabelled: Annotated[
        Path | None, Option(metavar="SRC", help="Scans to predict, and to pack if they are a challenge's.")
    ] = None,
    device: Annotated[str, Option(metavar="auto|cuda|cpu", help="auto takes every visible GPU.")] = "auto",
    slurm: Annotated[bool, Option("--slurm", help="Queue the steps as Slurm jobs, and return.")] = False,
    sbatch: Annotated[_Texts, _repeatable("KEY=VALUE", "For every job, as in account=lab")] = None,
    gpu_sbatch: Annotated[_Texts, _repeatable("KEY=VALUE", "For training and prediction only")] = None,
    shards: Annotated[
        int | None, Option(metavar="N", min=1, help="Parts to each prediction. Default: by its size.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list the steps and the disk space.")] = False,
    status: Annotated[bool, Option("--status", help="Only show how the study in DIR stands.")] = False,
) -> None:
    """Convert, split, train, fit, predict, evaluate and report.

    Run it again to continue. It does only what is missing or out of date.
    """
    from nnunet_ext import study as studies

    if status:
        result = studies.study_status(output)
        _print_steps(result)
        return _conclude(result)
    if not sources or not recipe:
        raise UsageError.at("study", "needs scans and a recipe", "Run it as: study SRC --recipe quick")
    if (sbatch or gpu_sbatch) and not slurm:
        raise UsageError.at("--sbatch", "applies only to Slurm", "Add --slurm")
    result = studies.study(
        sources,
        recipe,
        output,
        task=task,
        external=external or (),
        exclude_overlap=exclude_overlap or (),
        unlabelled=unlabelled,
        device=device,
        slurm=studies.Slurm(_pairs(sbatch), _pairs(gpu_sbatch)) if slurm else None,
        shards=shards,
        dry_run=dry_run,
    )
    if dry_run:
        return _print_preview(result)
    if not result.is_complete:
        _print_steps(result)
    return _conclude(result)


def _pairs(options: _Texts) -> dict[str, str]:
    for option in options or ():
        if "=" not in option:
            raise UsageError.at("--sbatch", f"is {option}", "Give KEY=VALUE, as in partition=gpu")
    return dict(option.removeprefix("--").split("=", 1) for option in options or ())


def _print_steps(result: "Study") -> None:
    width = max(len(step.name) for step in result.steps)
    for step in result.steps:
        took = "" if step.seconds is None else timedelta(seconds=round(step.seconds))
        details = "  ".join(map(str, filter(None, (step.job and f"job {step.job}", step.progress, step.log))))
        print(f"{step.name:<{width}}  {step.state:<11}  {took!s:>8}  {details}".rstrip())


def _print_preview(result: "Study") -> None:
    width = max(len(step.name) for step in result.steps)
    to_run = [step for step in result.steps if step.state != "done"]
    for step in result.steps:
        size = decimal(step.bytes) if step.bytes else ""
        print(f"{step.name:<{width}}  {'to run' if step in to_run else 'done':<6}  {size:>9}".rstrip())
    needed, free = decimal(sum(step.bytes for step in to_run)), decimal(result.free_bytes)
    print(f"\n{counted(len(to_run), 'step')} to run, needing roughly {needed} of disk space. {free} is free.")


def _conclude(result: "Study") -> None:
    if result.is_complete:
        print(f"\n{result.results}\nThe files are in {result.folder}.")
        if any(step.name == "submit" for step in result.steps):
            print("Its submission.zip holds the unlabelled scans' masks.")
    elif result.slurm_name:
        print(f"\nFollow it with --status. To end its jobs: scancel --name {result.slurm_name}")
    elif all(step.state != "running" for step in result.steps):
        print("\nThe study's command continues from here.")
    if any(step.state == "failed" for step in result.steps):
        print_problems(result.problems)
        raise Exit(1)
    finish(result.problems)
