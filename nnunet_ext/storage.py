"""Files that are either whole or absent, in plain formats that carry a version."""

import codecs
import csv
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from bs4.dammit import UnicodeDammit
from pydantic import BaseModel, ConfigDict, ValidationError

from nnunet_ext.errors import InputError, listing
from nnunet_ext.io.atomic import write_atomically

PathLike = str | os.PathLike[str]
Rows = Iterable[Sequence[object]]

MAX_TEXT_BYTES = 64 * 2**20


class Record(BaseModel):
    """Validated, unchanging data. Unknown keys are refused, so that a typing slip is never ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class StoredRecord(Record):
    """A record that users keep, and that every later release must open."""

    format_version: Literal[1] = 1


def validated[RecordT: BaseModel](
    kind: type[RecordT], content: object, where: Path | str, remedy: str
) -> RecordT:
    """Check `content` against a record type, and name each offending key."""
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        faults = {
            ".".join(map(str, fault["loc"])) or "content": fault["msg"].removeprefix("Value error, ")
            for fault in error.errors()
        }
        if any(
            fault["loc"][-1:] == ("format_version",) and isinstance(fault["input"], int)
            for fault in error.errors()
        ):
            raise InputError.at(
                where, "is in a format newer than this release", "Upgrade nnunet-ext"
            ) from None
        raise InputError.at(
            where, listing(f"{key}: {text}" for key, text in faults.items()), remedy
        ) from None


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError.at(path, "is larger than the limit of 64 MB", "Check that it is the right file")
        content = path.read_bytes()
    except OSError as error:
        raise InputError.at(path, f"cannot be read ({error.strerror})", "Check the path") from None
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError.at(path, f"is not valid JSON ({error})", "Correct it or write it again") from None


def write_json(path: Path, content: object) -> None:
    """Keys keep their order, which nnU-Net's region decoding depends on."""
    if isinstance(content, BaseModel):
        content = content.model_dump(mode="json", exclude_none=True)
    write_text(path, json.dumps(content, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_csv(path: Path, columns: Sequence[str], rows: Rows) -> None:
    with csv_rows(path, columns) as write:
        write(rows)


@contextmanager
def csv_rows(path: Path, columns: Sequence[str]) -> Iterator[Callable[[Rows], None]]:
    """Yield a function that appends rows to a table, which replaces `path` if the block succeeds."""
    with write_atomically(path) as temporary_path:
        with temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            writer = csv.writer(file)
            writer.writerow(columns)
            yield lambda rows: writer.writerows(map(_inert, row) for row in rows)
        # Excel reads UTF-8 only after a byte order mark. ASCII needs none, and some parsers would keep it.
        if not (content := temporary_path.read_bytes()).isascii():
            temporary_path.write_bytes(codecs.BOM_UTF8 + content)


def _inert(cell: object) -> object:
    """Keep a spreadsheet from running a case's name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
