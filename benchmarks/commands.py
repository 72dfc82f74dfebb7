"""Time a command, its function and its peer, on real files that are repeated under new names."""

import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from table import Row, cost_of, seconds_of

from nnunet_ext.tasks import get_task

TASK = "brats2023-gli"


def row(
    size: str, command: Sequence[object], function: Callable[[], object], peer: Sequence[object] = ()
) -> Row:
    """`command` has the arguments of `nnunet-ext`, and `peer` starts with its program."""
    seconds, memory = cost_of("nnunet-ext", *command)
    start = time.perf_counter()
    function()
    name = " ".join(command[: 1 + (command[0] == "submit")])
    what = f"`{name}`, {size} ({time.perf_counter() - start:.2f} s as a function; {memory:.0f} MB)"
    return Row(what, seconds, seconds_of(*peer) if peer else None, least_ratio=2)


def repeat(groups: list[dict[str, Path]], count: int, folder: Path) -> Path:
    """Link `count` cases into `folder`. Each group maps a pattern for the new name to its file."""
    for number, group in enumerate(itertools.islice(itertools.cycle(groups), count)):
        for pattern, path in group.items():
            link = folder / pattern.format(f"BraTS-GLI-{number:05d}-000")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.resolve())
    return folder


def labelled_cases(raw: Path) -> list[dict[str, Path]]:
    """The groups for `repeat`, from a converted data set."""
    return [
        {
            f"{{}}-{sequence}.nii.gz": raw / "imagesTr" / mask.name.replace(".nii", f"_000{channel}.nii")
            for channel, sequence in enumerate(get_task(TASK).sequences)
        }
        | {"{}-seg.nii.gz": mask}
        for mask in sorted(raw.glob("labelsTr/*"))
    ]
