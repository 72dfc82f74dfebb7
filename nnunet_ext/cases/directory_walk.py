"""List the volume files in a directory tree."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from nnunet_ext.cases.sequence_names import VOLUME_SUFFIX, get_stem
from nnunet_ext.dataset_json import PROBABILITY_FOLDER, writer_of
from nnunet_ext.errors import InputError, Problem

log = logging.getLogger(__name__)


def walk_volumes(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each directory under `root` that holds volumes, with their sorted file names."""
    if not root.is_dir():
        raise InputError.at(root, "is not a folder", "Check the path")

    def report_error(error: OSError) -> None:
        problem = Problem(error.filename, f"cannot be listed ({error.strerror})", "Check its permissions")
        if Path(error.filename) == root:
            raise InputError(problem)
        log.warning("Ignored %s", problem)

    visited = set()
    for name, subdirectories, file_names in os.walk(root, onerror=report_error, followlinks=True):
        directory, real_path = Path(name), os.path.realpath(name)
        # Links can form loops, and outputs often lie inside their source.
        is_output = directory.name == PROBABILITY_FOLDER or (
            "dataset.json" in file_names and writer_of(directory) in ("predict", "postprocess")
        )
        if real_path in visited or (is_output and directory != root):
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(d for d in subdirectories if not d.startswith((".", "__MACOSX")))
        if volume_names := _select_volumes(file_names):
            yield directory, volume_names


def _select_volumes(file_names: Sequence[str]) -> list[str]:
    """Return the visible volumes. A `.hdr` file stands for its `.img` file too."""
    names = sorted(name for name in file_names if VOLUME_SUFFIX.search(name) and not name.startswith("."))
    header_stems = {get_stem(name) for name in names if name.lower().endswith((".hdr", ".hdr.gz"))}
    return [
        name
        for name in names
        if not (name.lower().endswith((".img", ".img.gz")) and get_stem(name) in header_stems)
    ]
