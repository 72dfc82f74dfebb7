"""What becomes of the steps' outputs: which may be written, which are set aside, and which are damaged."""

import itertools
import logging
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

from nnunet_ext.errors import InputError, Problem
from nnunet_ext.io.atomic import remove_path
from nnunet_ext.io.hashing import get_file_signature
from nnunet_ext.io.output_directory import create_overwrite_error
from nnunet_ext.nnunet.model_directory import ModelDirectory
from nnunet_ext.storage import read_json
from nnunet_ext.study import layout
from nnunet_ext.study.steps import Step

log = logging.getLogger(__name__)


def require_own(folder: Path, steps: Sequence[Step], earlier: Iterable[Step]) -> None:
    own = {path for step in earlier for path in step.written}
    paths = dict.fromkeys(folder / path for step in steps for path in step.written if path not in own)
    if existing_paths := [path for path in paths if path.exists()]:
        raise create_overwrite_error(existing_paths)


def require_whole_models(folder: Path, steps: Sequence[Step]) -> None:
    """Finds files that were cut short, which would otherwise fail a step days later, or in another's hands.

    Mending is left to the user, who may have a copy.
    """
    faults: dict[Path, str] = {}
    for step in steps:
        if step.trains and step.output:
            checkpoints = ModelDirectory(folder / step.output).list_checkpoints("checkpoint_*.pth")
            remedy = "delete it, and the study trains on from that fold's last whole checkpoint, if any"
            faults |= {path: remedy for path in checkpoints if not zipfile.is_zipfile(path)}
        elif step.output and step.output.startswith(layout.pipeline("")):
            remedy = f"delete {folder / step.output}, and the study makes it again"
            faults |= {path: remedy for path in folder.glob(f"{step.output}/**/[!.]*") if _is_damaged(path)}
    if faults:
        raise InputError(*(Problem(path, "is damaged", f"Restore it. Or {faults[path]}") for path in faults))


def _is_damaged(path: Path) -> bool:
    try:
        if path.suffix == ".safetensors":
            safe_open(path, "numpy")
        elif path.suffix == ".json":
            read_json(path)
    except (SafetensorError, InputError):
        return True
    return False


def retire(folder: Path, step: Step, finished_ns: int | None) -> None:
    """Delete the outputs of an outdated step. Archive them if they are precious or were edited.

    `finished_ns` is the modification time of the step's record, if the step finished.
    """
    for output in step.written:
        path = folder / output
        if not (step.is_precious or _is_edited(path, finished_ns)):
            remove_path(path)
        elif path.exists():
            archive_path = _get_archive_path(folder, output, step.key)
            numbered_paths = (Path(f"{archive_path}-{number}") for number in itertools.count(2))
            destination = next(p for p in itertools.chain([archive_path], numbered_paths) if not p.exists())
            move(path, destination)
            log.warning("%s is out of date. It is kept in %s.", output, destination)


def _is_edited(path: Path, finished_ns: int | None) -> bool:
    # Trainings write their configurations into the preprocessed data, so times prove nothing there.
    if finished_ns is None or path.parent.name == "nnUNet_preprocessed":
        return False
    files = filter(Path.is_file, itertools.chain([path], path.rglob("*")))
    return any(get_file_signature(file).modified_ns > finished_ns for file in files)


def recover(folder: Path, step: Step) -> None:
    """Weights that were set aside come back when their settings do."""
    archive_path = _get_archive_path(folder, step.output or "", step.key)
    if step.trains and step.output and archive_path.exists() and not (folder / step.output).exists():
        move(archive_path, folder / step.output)
        log.info("%s was trained with these settings before, and is back in use.", step.output)


def _get_archive_path(folder: Path, output: str, key: str) -> Path:
    return folder / layout.SUPERSEDED / f"{Path(output).name}-{key[:12]}"


def move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.rename(destination)
