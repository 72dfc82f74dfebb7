"""Subcommands that read cohorts of scans."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from nnunet_ext.cli.options import Resample, SourceTask, UntoldTask, Workdir
from nnunet_ext.cli.output import counted, finish, print_problems
from nnunet_ext.errors import escape_surrogates, listing

if TYPE_CHECKING:
    from nnunet_ext.dataset_conversion import Inspection

Sources = Annotated[list[Path], Argument(metavar="SRC", help="Folders of cases, or tables of paths.")]
AutomaticMasks = Annotated[
    bool, Option("--automatic-masks", help="Use an automatic mask where no expert has revised one.")
]

_EXAMPLE_COUNT = 5

commands = Typer()


@commands.command()
def check(
    sources: Sources,
    task: UntoldTask = None,
    source_task: SourceTask = None,
    automatic_masks: AutomaticMasks = False,
    resample: Resample = False,
    table: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Write how each file was read, to edit and pass as SRC.")
    ] = None,
) -> None:
    """List every problem in a cohort, in one pass, and show how its files were read."""
    from nnunet_ext import dataset_conversion

    result = dataset_conversion.check(
        sources,
        task=task,
        source_task=source_task,
        automatic_masks=automatic_masks,
        resample=resample,
        table=table,
    )
    _print_file_assignment(result)
    for name, count in result.tasks.items():
        print(f"{name}: {counted(count, 'case')}")
    sound, patients = counted(len(result.sound_cases), "sound case"), counted(result.patients, "patient")
    print(f"{sound} of {patients}, {len(result.labelled_cases):,} with a mask.")
    if box := result.extent:
        top = "" if box.last_labelled_slice is None else f", and labels end at z {box.last_labelled_slice}"
        print(
            f"For cropping, in voxels: heads span x {box.x_min}-{box.x_max}, y {box.y_min}-{box.y_max}{top}."
        )
    print_problems(result.warnings, "warning")
    finish(result.problems)


def _print_file_assignment(result: "Inspection") -> None:
    """Print the file names of each type, the first cases' patients and directories, and all ignored files."""
    name_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for case in result.cases:
        for file in case.files:
            name_counts["+".join(file.sequences) or file.kind][
                file.path.name.replace(case.id, "CASE", 1)
            ] += 1
    lines = [
        f"Read as {file_type}: {listing(f'{name} ({count:,})' for name, count in counts.most_common())}"
        for file_type, counts in sorted(name_counts.items())
    ]
    lines += [
        f"Case {case.id} of patient {result.patient_by_case[case.id]}: {case.folder}"
        for case in result.cases[:_EXAMPLE_COUNT]
    ]
    if len(result.cases) > _EXAMPLE_COUNT:
        lines.append(f"--table lists all {len(result.cases):,} cases.")
    lines += [f"Ignored {file.path}: {file.ignore_reason}." for file in result.ignored_files]
    print(escape_surrogates("\n".join(lines)))


@commands.command()
def convert(
    sources: Sources,
    dataset_id: Annotated[int, Option(metavar="N", help="nnU-Net's ID for the data set, 1 to 999.")],
    task: Annotated[
        str | None,
        Option("--task", metavar="TASK", help="A name or TOML file to merge into. Default: the commonest."),
    ] = None,
    regions: Annotated[bool, Option("--regions", help="Train on nested regions, not single labels.")] = False,
    exclude_overlap: Annotated[
        list[str] | None,
        Option(
            metavar="WHAT", help="Leave out the patients of a source, data set or mapping table. Repeatable."
        ),
    ] = None,
    source_task: SourceTask = None,
    automatic_masks: AutomaticMasks = False,
    resample: Resample = False,
    workdir: Workdir = None,
) -> None:
    """Write cohorts as one nnU-Net data set, with folds by patient."""
    from nnunet_ext import dataset_conversion

    result = dataset_conversion.convert(
        sources,
        dataset_id,
        task=task,
        source_task=source_task,
        regions=regions,
        exclude_overlap=exclude_overlap or [],
        automatic_masks=automatic_masks,
        resample=resample,
        workdir=workdir,
    )
    for case, reason in result.left_out.items():
        print(f"Left out {case}: {reason}.")
    print_problems(result.warnings, "warning")
    labels = ", ".join(f"{number} {tissue}" for tissue, number in result.task.labels.items())
    training, test = counted(len(result.training_cases), "training case"), len(result.test_cases)
    print(f"{result.folder} has {training} and {test:,} for testing, as {result.task.name} ({labels}).")
    if result.training_cases and not result.problems:
        print(f"Next: nnUNetv2_plan_and_preprocess -d {dataset_id} -c 3d_fullres --verify_dataset_integrity")
    finish(result.problems)
