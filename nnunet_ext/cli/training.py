"""Subcommands that set training up."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from nnunet_ext.cli.options import Workdir

commands = Typer()


@commands.command()
def env(
    workdir: Annotated[Path, Argument(metavar="WORKDIR", help="Will hold nnU-Net's three folders.")],
) -> None:
    """Print the variables that stock nnU-Net commands need.

    Use it as: eval "$(nnunet-ext env WORKDIR)"
    """
    from nnunet_ext.trainers import environment

    for name, value in environment(workdir).items():
        print(f"export {name}={shlex.quote(value)}")


@commands.command()
def configure(
    dataset: Annotated[str, Argument(metavar="DATASET", help="nnU-Net's ID or name.")],
    name: Annotated[str, Argument(metavar="NAME", help="The new configuration's name.")],
    recipe: Annotated[
        str | None, Option(metavar="default|paper", help="paper is each trainer's exact one.")
    ] = None,
    init_from: Annotated[Path | None, Option(metavar="FILE", help="A checkpoint to start from.")] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Most epochs to train for.")] = None,
    steps_per_epoch: Annotated[int | None, Option(metavar="N", help="Training batches an epoch.")] = None,
    validation_steps: Annotated[int | None, Option(metavar="N", help="Validation batches an epoch.")] = None,
    learning_rate: Annotated[float | None, Option(metavar="X", help="The rate at the start.")] = None,
    weight_decay: Annotated[float | None, Option(metavar="X", help="The optimiser's weight decay.")] = None,
    patience: Annotated[int | None, Option(metavar="N", help="Stop after N epochs without a gain.")] = None,
    width: Annotated[float | None, Option(metavar="X", help="Scales the channels. 1 is the paper's.")] = None,
    size: Annotated[str | None, Option(metavar="S|B|M|L", help="MedNeXt's size.")] = None,
    kernel: Annotated[int | None, Option(metavar="3|5", help="MedNeXt's kernel.")] = None,
    checkpointing: Annotated[
        bool | None, Option(help="Trade time for memory in MedNeXt and SwinUNETR.")
    ] = None,
    precision: Annotated[
        str | None,
        Option(metavar="auto|bfloat16|float32", help="auto is 16 bits where the device has them."),
    ] = None,
    case_memory: Annotated[
        float | None, Option(metavar="GIB", help="Most memory for cases on the device. The rest stream.")
    ] = None,
    patch_size: Annotated[tuple[int, int, int] | None, Option(metavar="Z Y X", help="In voxels.")] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Patches a batch.")] = None,
    base: Annotated[str, Option(metavar="NAME", help="The configuration to inherit from.")] = "3d_fullres",
    plans: Annotated[
        str, Option("--plans", "-p", metavar="NAME", help="The plans to add to.")
    ] = "nnUNetPlans",
    workdir: Workdir = None,
) -> None:
    """Add a named configuration to a data set's plans.

    What you leave out comes from the base configuration, or else from the trainer's recipe.
    """
    from nnunet_ext import trainers

    settings = {
        "recipe": recipe and recipe.lower(),
        "init_from": init_from,
        "epochs": epochs,
        "steps_per_epoch": steps_per_epoch,
        "validation_steps": validation_steps,
        "learning_rate": learning_rate,
        "weight_decay": weight_decay,
        "patience": patience,
        "width": width,
        "size": size and size.upper(),
        "kernel": kernel,
        "checkpointing": checkpointing,
        "precision": precision and precision.lower(),
        "case_memory": case_memory,
    }
    result = trainers.configure(
        dataset,
        name,
        base=base,
        plans=plans,
        patch_size=patch_size,
        batch_size=batch_size,
        settings=settings,
        workdir=workdir,
    )
    print(f"{result.plans_file} now has the configuration {name}.")
    command = ["nnUNetv2_train", dataset, name, "0", "-p", plans, "-tr", "TRAINER"]
    print(f"Next: {shlex.join(command)}, such as nnUNetTrainerMultiEncoderSE")
