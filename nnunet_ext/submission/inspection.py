"""Checking any archive offline: for what the challenge rejects, and for what it would silently score as 0."""

import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from nnunet_ext.batch import for_each_case
from nnunet_ext.cohorts import MAX_CASES, find_cases
from nnunet_ext.errors import InputError, Problem, listing
from nnunet_ext.labels import Numbering, read_mask
from nnunet_ext.storage import PathLike
from nnunet_ext.submission.archive import challenge_of, scan_grid
from nnunet_ext.tasks import TaskLike, get_task, known_patient
from nnunet_ext.volumes import Grid, Volume

# Even as floats, the masks of a whole training set take a few hundred MB.
MAX_BYTES = 4 * 2**30
# One mask on the largest BraTS grid has 46 MB before compression.
MAX_MEMBER_BYTES = 2**27

_IGNORED = re.compile(r"(^|/)(__|\._|~|\.DS_Store)[^/]*$|\.idea")
_ARCHIVE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError)


@dataclass(frozen=True)
class ArchiveCheck:
    sound_masks: list[str]
    problems: list[Problem]


def submit_check(archive: PathLike, task: TaskLike, images: PathLike | None = None) -> ArchiveCheck:
    """Find every fault of a zip or tar file. Only `images` show missing cases and misplaced grids."""
    archive, task = Path(archive), get_task(task)
    challenge = challenge_of(task)
    ending = re.compile(rf"(?<!\d)({challenge.id_pattern})(\.nii\.gz)?$")
    scans = {} if images is None else {case.id: case for case in find_cases(images, task)}
    case_of = {match[1]: case for case in scans if (match := ending.search(case))}
    problems: list[Problem] = []
    files: dict[str, list[tuple[str, Path]]] = {}

    def check(number: str) -> None:
        (name, path), *others = files[number]
        where = f"{archive}: {name}"
        if others:
            raise InputError.at(
                where, f"has the same ID as {listing(n for n, _ in others)}", "Keep one of them"
            )
        stem = PurePosixPath(name).name.removesuffix(".nii.gz")
        if (known_patient(stem) and not task.patient(stem)) or (scans and number not in case_of):
            raise InputError.at(where, f"is no case of {images or task.name}", "Remove it, or check --task")
        try:
            mask = read_mask(path, Numbering.of(task), task)
            if scans:
                _require_stored_as(mask, scan_grid(scans[case_of[number]], task))
            elif challenge.shape and mask.grid.shape != challenge.shape:
                cause = f"has {mask.grid}, not {'x'.join(map(str, challenge.shape))}"
                raise InputError.at(path, cause, "Save it on the grid of the challenge's scan")
        except InputError as error:
            raise InputError(
                *(replace(p, where=where) if p.where == path else p for p in error.problems)
            ) from None

    with TemporaryDirectory() as scratch:
        for index, (name, content) in enumerate(_members(archive)):
            if (match := ending.search(name)) and match[2]:
                # The archive's own names never become paths.
                (path := Path(scratch, f"{index}.nii.gz")).write_bytes(content)
                files.setdefault(match[1], []).append((name, path))
            else:
                cause = "is not named as a case's ID directly followed by .nii.gz"
                problems.append(Problem(f"{archive}: {name}", cause, "Rename it, or remove it"))
        sound, faults = for_each_case(check, {number: number for number in files}, "Checking")
    problems += [replace(fault, case=None) for fault in faults]
    present = {case_of.get(number) for number in files}
    problems += [
        Problem(archive, f"has no mask for {case}", "Add it") for case in scans if case not in present
    ]
    if not files and not problems:
        problems.append(Problem(archive, "holds no masks", "Write it with `nnunet-ext submit zip`"))
    return ArchiveCheck([files[number][0][0] for number in sound], problems)


def _require_stored_as(mask: Volume, scan: Grid) -> None:
    """The scorers compare arrays, so even the right mask in another axis order is wrong."""
    if mask.on(scan).data.strides != mask.data.strides:
        cause = f"is stored in another orientation than {scan.path}"
        raise InputError.at(mask.grid.path, cause, "Pack it with `nnunet-ext submit zip`, which turns it")


def _members(path: Path) -> Iterator[tuple[str, bytes]]:
    """The name and content of each file that the challenge looks at."""
    total = 0

    def counts(index: int, name: str, size: int) -> bool:
        nonlocal total
        total += size
        if size > MAX_MEMBER_BYTES:
            cause = f"unpacks to {size:,} bytes, and the limit for one mask is {MAX_MEMBER_BYTES:,}"
            raise InputError.at(f"{path}: {name}", cause, "Remove it, or save it as a compressed uint8 mask")
        if total > MAX_BYTES or index > 4 * MAX_CASES:
            cause = f"holds more than the limit of 4 GB or {4 * MAX_CASES:,} files"
            raise InputError.at(path, cause, "Check that it holds only masks")
        return not _IGNORED.search(name)

    with path.open("rb") as stored:
        try:
            if zipfile.is_zipfile(stored):
                zipped = zipfile.ZipFile(stored)
                entries = [e for i, e in enumerate(zipped.infolist()) if counts(i, e.filename, e.file_size)]
                # Without a size, `read` would inflate all of a member that is larger than it claims.
                yield from (
                    (e.filename, zipped.open(e).read(e.file_size + 1)) for e in entries if not e.is_dir()
                )
            else:
                stored.seek(0)
                with tarfile.open(fileobj=stored) as tar:
                    for index, member in enumerate(tar):
                        if counts(index, member.name, member.size) and not member.isdir():
                            file = tar.extractfile(member) if member.isfile() else None
                            yield member.name, file.read() if file else b""
        except (*_ARCHIVE_ERRORS, EOFError, MemoryError, OSError, RuntimeError, ValueError):
            cause = "is damaged, encrypted, or neither a zip nor a tar file"
            raise InputError.at(path, cause, "Write it again with `nnunet-ext submit zip`") from None
