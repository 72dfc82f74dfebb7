"""Arguments and options that several subcommands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Predictions = Annotated[Path, Argument(metavar="PRED", help="Folder of predicted masks.")]
References = Annotated[Path, Argument(metavar="REF", help="Reference masks, or labelled cases.")]
TaskName = Annotated[
    str, Option("--task", metavar="TASK", help="A name, such as brats2023-gli, or a TOML file.")
]
UntoldTask = Annotated[
    str | None, Option("--task", metavar="TASK", help="A name or a TOML file, where the IDs do not tell.")
]
OutputFolder = Annotated[Path, Option("--output", "-o", metavar="OUT", help="Folder to write into.")]
Workdir = Annotated[
    Path | None, Option(metavar="DIR", help="Holds nnU-Net's three folders. Default: nnU-Net's variables.")
]
SourceTask = Annotated[
    str | None, Option(metavar="TASK", help="The numbering of the experts' masks, whatever their names say.")
]
Resample = Annotated[
    bool, Option("--resample", help="Bring sequences that are aligned in the world onto one grid.")
]
Mirrors = Annotated[int, Option(metavar="0|1|2|8", help="For each tile. 8 is stock nnU-Net's.")]
