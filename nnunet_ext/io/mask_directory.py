"""An output directory of masks, each with a receipt that records what it was computed from."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from nnunet_ext.batch import for_each_case
from nnunet_ext.dataset_json import Writer, describe_task, writer_of
from nnunet_ext.errors import InputError, Problem, UsageError, listing
from nnunet_ext.io.atomic import remove_temporary_paths, replace_files, reserve_temporary_path
from nnunet_ext.io.hashing import hash_content, hash_file
from nnunet_ext.io.locking import UPDATE_TIMEOUT_SECONDS, hold_lock, require_unlocked
from nnunet_ext.io.output_directory import OutputFiles, require_own_directory, require_replaceable
from nnunet_ext.storage import StoredRecord, read_json, validated, write_json
from nnunet_ext.tasks import Task
from nnunet_ext.volumes import Volume, encode_volume, read_volume

log = logging.getLogger(__name__)

_RECEIPTS = ".receipts"


class _CaseReceipt(StoredRecord):
    """All fields but `summary` hold hashes."""

    method: str
    inputs: str
    mask: str
    summary: dict[str, object]
    sources: list[str] = []
    """Of the input paths, which may contain a patient's name."""
    replacing: list[str] | None = None
    """Of the previous mask, if any. Present only until all the case's files have been swapped."""


class CaseInputs(NamedTuple):
    content_hash: str
    path_hashes: list[str]

    @classmethod
    def from_files(cls, paths: Iterable[Path], content: object) -> Self:
        """`content` is any JSON value that changes with the content of `paths`."""
        path_hashes = [hash_content(os.fsencode(path.parent.resolve() / path.name)) for path in paths]
        return cls(hash_content(content), sorted(path_hashes))


class CacheStatus(NamedTuple):
    pending: dict[str, CaseInputs]
    current: list[str]
    problems: list[Problem]
    """Of the cases whose inputs cannot be read."""


class MaskDirectory[Summary: BaseModel]:
    """`method` is all that a mask depends on besides its case's files: the models, rules and options.

    `table_names` are the files that summarize the masks. All reading and writing happens within `lock`.
    """

    def __init__(
        self,
        directory: Path,
        task: Task,
        writer: Writer,
        method: object,
        summary_type: type[Summary],
        table_names: Sequence[str],
    ) -> None:
        self.directory, self.task, self._writer, self._summary_type = directory, task, writer, summary_type
        self._method = hash_content([method, task.model_dump(), metadata.version("nnunet-ext")])
        self.tables = OutputFiles(directory, table_names, is_own_directory=True)

    @contextmanager
    def lock(self, shard: tuple[int, int] | None = None) -> Iterator[None]:
        """Exclude all other writers, except the other shards `(index, count)` of the same method."""
        directory, lock_path = self.directory, self.directory / ".masks.lock"
        self._require_own()  # before the lock file is written into it
        with ExitStack() as locks:
            with ExitStack() as directory_lock:
                directory_lock.enter_context(
                    hold_lock(lock_path, directory, UPDATE_TIMEOUT_SECONDS if shard else 0)
                )
                self._require_own()
                shard_locks = sorted(directory.glob(".shard-*.lock"))
                if shard:
                    prefix = f".shard-{self._method[:12]}-{shard[1]}-"
                    require_unlocked(
                        [path for path in shard_locks if not path.name.startswith(prefix)], directory
                    )
                    locks.enter_context(hold_lock(directory / f"{prefix}{shard[0]}.lock", directory))
                else:
                    require_unlocked(shard_locks, directory)
                    locks.push(directory_lock.pop_all())
                    for path in (
                        self._get_mask_path("_"),
                        self._get_receipt_path("_"),
                        *self.get_auxiliary_paths("_"),
                    ):
                        remove_temporary_paths(path.parent)
            yield

    def _require_own(self) -> None:
        require_own_directory(self.directory, self._writer, is_own=writer_of(self.directory) == self._writer)

    def require_only(self, cases: Iterable[str]) -> None:
        """Raise `UsageError` if the directory has a mask of any case outside `cases`."""
        if other_cases := sorted(set(_list_cases(self.directory)) - set(cases)):
            cause = f"holds masks from other predictions: {listing(other_cases, 3)}"
            raise UsageError.at(
                self.directory, cause, "Choose a new or empty folder, so that they are not mixed"
            )

    def get_auxiliary_paths(self, case: str) -> dict[Path, bool]:
        """Return the other files that `case` can have, and whether each is requested."""
        return {}

    def get_cache_status[Item](
        self, read_inputs: Callable[[Item], CaseInputs], items: Mapping[str, Item]
    ) -> CacheStatus:
        """Find the cases to compute. A mask that a user has corrected is current if its inputs are."""
        inputs, problems = for_each_case(read_inputs, items, "Comparing")
        pending = {case: value for case, value in inputs.items() if not self._is_current(case, value)}
        return CacheStatus(pending, [case for case in inputs if case not in pending], problems)

    def _is_current(self, case: str, inputs: CaseInputs) -> bool:
        requested = [path for path, is_requested in self.get_auxiliary_paths(case).items() if is_requested]
        return self.is_computed_from(case, inputs) and all(
            path.is_file() and path.stat().st_size for path in (self._get_mask_path(case), *requested)
        )

    def is_computed_from(self, case: str, inputs: CaseInputs | None = None) -> bool:
        """Return whether `case` has a complete receipt with this method and any given `inputs`."""
        receipt = _read_receipt(self._get_receipt_path(case))
        return (
            receipt is not None
            and (receipt.method, receipt.replacing) == (self._method, None)
            and (inputs is None or receipt.inputs == inputs.content_hash)
        )

    def find_corrected_masks(self, cases: Iterable[str]) -> dict[str, list[Problem]]:
        """Return the cases whose mask differs from its receipt, with any problems in reading that mask."""
        corrected: dict[str, list[Problem]] = {}
        for case in cases:
            if hash_file(path := self._get_mask_path(case)) not in self._get_mask_hashes(case):
                corrected[case] = []
                try:
                    read_volume(path)
                except InputError as error:
                    remedy = "It was edited, so it is kept. Repair it, or delete it to have it recomputed"
                    corrected[case] = [
                        replace(problem, case=case, remedy=remedy) for problem in error.problems
                    ]
        return corrected

    def prepare(self, status: CacheStatus, same_patient: Iterable[list[str]] = ()) -> None:
        """Check that every pending result may be replaced, and write `dataset.json`. Nothing is removed."""
        if not (status.pending or status.current) and status.problems and _list_cases(self.directory):
            raise InputError(*status.problems)
        require_replaceable(
            {self._get_mask_path(case): self._get_mask_hashes(case) for case in status.pending}, InputError
        )
        if conflicts := [
            case for case, inputs in status.pending.items() if self._is_other_case(case, inputs)
        ]:
            cause = "was computed from files with other paths and content, so it may be another patient's"
            remedy = "Choose another output or another case ID, or delete that mask"
            raise InputError.at(listing(map(self._get_mask_path, conflicts), 3), cause, remedy)
        self.tables.require_replaceable()
        descriptions = self.get_descriptions(describe_task(self.task, self._writer, same_patient))
        for path, description in descriptions.items():
            _require_same_labels(path, description)
        for path, description in descriptions.items():
            write_json(path, description)

    def get_descriptions(self, description: dict[str, Any]) -> dict[Path, dict[str, Any]]:
        """Return the content of each `dataset.json` to write, given that of the masks."""
        return {self.directory / "dataset.json": description}

    def _is_other_case(self, case: str, inputs: CaseInputs) -> bool:
        """An equal ID proves nothing: the inputs must have the same content, or share a path."""
        receipt = _read_receipt(self._get_receipt_path(case))
        return (
            receipt is not None
            and self._get_mask_path(case).exists()
            and receipt.inputs != inputs.content_hash
            and set(receipt.sources).isdisjoint(inputs.path_hashes)
        )

    def write_case(
        self,
        case: str,
        inputs: CaseInputs,
        mask: Volume,
        summary: Summary,
        auxiliary_writers: Mapping[Path, Callable[[Path], None]] | None = None,
    ) -> None:
        """Replace the files of `case`, once all are written. Each writer is called with a temporary path."""
        content, mask_path = encode_volume(mask), self._get_mask_path(case)
        writers = {**(auxiliary_writers or {}), mask_path: lambda path: path.write_bytes(content)}
        receipt = _CaseReceipt(
            method=self._method,
            inputs=inputs.content_hash,
            mask=hash_content(content),
            summary=summary.model_dump(),
            sources=inputs.path_hashes,
        )
        is_same_result = self.is_computed_from(case, inputs)
        with ExitStack() as stack:
            staged = {path: stack.enter_context(reserve_temporary_path(path)) for path in writers}
            for path, write_file in writers.items():
                write_file(staged[path])
            # The user may have corrected the mask since `prepare`.
            require_replaceable({mask_path: self._get_mask_hashes(case)}, InputError)
            previous = [hash_file(mask_path)] if mask_path.exists() else []
            write_json(self._get_receipt_path(case), receipt.model_copy(update={"replacing": previous}))
            replace_files(staged)
        if not is_same_result:
            for path in self.get_auxiliary_paths(case).keys() - writers.keys():
                path.unlink(missing_ok=True)
        write_json(self._get_receipt_path(case), receipt)

    def read_summaries(self) -> dict[str, Summary]:
        """Return the summary of every mask that has a complete receipt, whichever method computed it."""
        receipts = {case: _read_receipt(self._get_receipt_path(case)) for case in _list_cases(self.directory)}
        return {
            case: self._summary_type.model_validate(receipt.summary)
            for case, receipt in receipts.items()
            if receipt and receipt.replacing is None
        }

    def _get_mask_hashes(self, case: str) -> list[str]:
        receipt = _read_receipt(self._get_receipt_path(case))
        return [receipt.mask, *(receipt.replacing or ())] if receipt else []

    def _get_mask_path(self, case: str) -> Path:
        return self.directory / f"{case}.nii.gz"

    def _get_receipt_path(self, case: str) -> Path:
        return self.directory / _RECEIPTS / f"{case}.json"


def warn_of_mixed_methods(directory: Path) -> None:
    """Warn if an interrupted or partly failed rerun has left masks of several methods in `directory`."""
    receipts = (_read_receipt(directory / _RECEIPTS / f"{case}.json") for case in _list_cases(directory))
    if len({receipt.method for receipt in receipts if receipt}) > 1:
        log.warning(
            "%s mixes masks of different models or options. Rerun the command that wrote it.", directory
        )


def _list_cases(directory: Path) -> list[str]:
    return sorted(path.name.removesuffix(".nii.gz") for path in directory.glob("[!.]*.nii.gz"))


def _read_receipt(path: Path) -> _CaseReceipt | None:
    with suppress(InputError):
        return validated(_CaseReceipt, read_json(path), path, "")
    return None


def _require_same_labels(path: Path, description: Mapping[str, Any]) -> None:
    """Earlier volumes stay until each is replaced, so the `dataset.json` at `path` must fit them too."""
    if path.is_file() and _list_cases(path.parent):
        previous = read_json(path)
        if any(previous.get(key) != description.get(key) for key in ("labels", "regions_class_order")):
            cause = f"holds results with the labels {previous.get('labels')}, not {description['labels']}"
            raise UsageError.at(path.parent, cause, "Choose another output, or delete those results")
