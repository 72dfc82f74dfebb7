"""Subcommands that measure tumours and group them."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from nnunet_ext.cli.options import UntoldTask, Workdir
from nnunet_ext.cli.output import counted, finish

if TYPE_CHECKING:
    from nnunet_ext.dataset_conversion import Split

Preset = Annotated[
    Literal["default", "paper"], Option(help="`paper` keeps its authors' binning and scaling.")
]

commands = Typer()


@commands.command()
def radiomics(
    source: Annotated[Path, Argument(metavar="SRC", help="A folder of cases, or a table of paths.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.csv", help="The table to write.")],
    masks: Annotated[
        Path | None, Option(metavar="DIR", help="Masks to use, such as predictions. Default: the cases' own.")
    ] = None,
    task: UntoldTask = None,
    preset: Preset = "default",
    engine: Annotated[
        Literal["builtin", "pyradiomics"],
        Option(
            help="Both give the same values. builtin is faster. pyradiomics runs in the interpreter "
            "that NNUNET_EXT_PYRADIOMICS_PYTHON names."
        ),
    ] = "builtin",
    parameters: Annotated[
        Path | None, Option(metavar="FILE", help="A parameter file for --engine pyradiomics.")
    ] = None,
) -> None:
    """Measure the shape and texture of each case's largest lesion."""
    from nnunet_ext.postprocessing.radiomics import radiomics

    result = radiomics(
        source, output, masks=masks, task=task, preset=preset, engine=engine, parameters=parameters
    )
    _print_reasons(result.no_subtype)
    if result.features or result.no_subtype:
        features, cases = counted(len(result.names), "feature"), counted(len(result.features), "case")
        print(f"{output} has {features} of {cases}, as {result.task.name}.")
    finish(result.problems)


@commands.command()
def split(
    dataset: Annotated[str, Argument(metavar="DATASET", help="nnU-Net's ID or name for the data set.")],
    test_fraction: Annotated[
        float, Option(metavar="F", help="The share of labelled cases to hold out for good, such as 0.2.")
    ] = 0.0,
    preset: Preset = "default",
    task: UntoldTask = None,
    workdir: Workdir = None,
) -> None:
    """Make folds by patient and tumour subtype, and a test set."""
    from nnunet_ext import dataset_conversion

    result = dataset_conversion.split(
        dataset, test_fraction=test_fraction, preset=preset, task=task, workdir=workdir
    )
    _print_shares(result)
    _print_reasons(result.no_subtype)
    training = counted(sum(map(len, result.folds)), "training case")
    folds, test = len(result.folds), len(result.test_cases)
    print(f"{result.folder} has {training} in {folds} folds, and {test:,} held out.")
    finish(result.problems)


def _print_shares(result: "Split") -> None:
    if not result.fitted:
        return
    parts = {f"Fold {index}": fold for index, fold in enumerate(result.folds)} | {"Test": result.test_cases}
    print("Subtype" + "".join(f"{title:>8}" for title in parts) + "  Marked by")
    for subtype, marks in enumerate(result.fitted.marks(2)):
        counts = (sum(result.subtypes[case] == subtype for case in cases) for cases in parts.values())
        marked = ", ".join(f"{'high' if offset > 0 else 'low'} {name}" for name, offset in marks.items())
        print(f"{subtype:<7}{''.join(f'{count:>8,}' for count in counts)}  {marked}")


def _print_reasons(no_subtype: dict[str, str]) -> None:
    for reason, count in Counter(no_subtype.values()).most_common():
        print(f"No subtype for {counted(count, 'case')}: {reason}.")
