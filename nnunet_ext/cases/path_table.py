"""Read and write a table of paths, with one row for each case."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from nnunet_ext.cases.case import Case, CaseFile
from nnunet_ext.cases.identity import get_dataset_key
from nnunet_ext.cases.sequence_names import VOLUME_SUFFIX, FileType, NameParser
from nnunet_ext.errors import InputError, Problem, listing
from nnunet_ext.names import simplified
from nnunet_ext.storage import write_csv
from nnunet_ext.tables import find_table, is_table, read_table
from nnunet_ext.tasks import Task, known_patient, patient_of

log = logging.getLogger(__name__)

_ID_TERM = "(id|identifier|name|no|nr|num|number|code)?"
_CASE_COLUMN = re.compile(rf"(case|scan){_ID_TERM}|id")
_PATIENT_COLUMN = re.compile(rf"(patient|pat|pt|subject|subj|sub|participant|person){_ID_TERM}|mrn|pid")
_MASK_COLUMN = re.compile(r"(mask|label|segmentation|groundtruth|gt)s?")
_PATH_TERM = re.compile(r"[-_ ]*(path|file)$", re.IGNORECASE)
_AUTOMATIC_MASK_COLUMN = "automatic_mask"
_COMMENT_COLUMNS = ("ignored_file", "ignored_because")
_FRAME_SEPARATOR, _PATH_SEPARATOR = "+", " | "
_EMPTY_VALUES = ("", "na", "none", "nan", "null")
# An ID becomes part of a file name.
_VALID_ID = re.compile(r'[^./\\:*?"<>|\x00-\x1f][^/\\:*?"<>|\x00-\x1f]*')
# An invisible difference would make two patients of one.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")
# `write_csv` escapes the cells that a spreadsheet would evaluate.
_FORMULA_ESCAPE = re.compile(r"^'(?=[-=+@])")


def is_path_table(path: Path, task: Task | None) -> bool:
    """Test whether `path` is a table with columns for an ID and a sequence."""
    return is_table(path) and find_table(path, partial(_is_header, parser=NameParser(task))) is not None


def read_path_table(path: Path, task: Task | None) -> list[CaseFile]:
    """Return every file in the table. Relative paths start at the table's directory.

    Raises `InputError` with all invalid rows.
    """
    parser = NameParser(task)
    remedy = "Title the columns, for example: case,patient,t1n,t1c,t2w,t2f,mask"
    table = read_table(path, partial(_is_header, parser=parser), remedy)
    case_column, patient_column = (
        _find_column(path, table.header, p) for p in (_CASE_COLUMN, _PATIENT_COLUMN)
    )
    column_types = [_get_column_type(title, parser) for title in table.header]
    comment_columns = {index for index, title in enumerate(table.header) if title in _COMMENT_COLUMNS}
    unknown_titles = [
        title
        for index, title in enumerate(table.header)
        if title and column_types[index][0] == "other"
        if index not in (case_column, patient_column, *comment_columns)
    ]
    if unknown_titles:
        hint = " If one identifies patients, title it `patient`." if patient_column is None else ""
        log.warning("%s: ignored the unknown columns %s.%s", path, ", ".join(unknown_titles), hint)

    table_key = (*path.resolve().parent.parts[1:], path.stem)
    files_by_row: dict[int, list[CaseFile]] = {}
    problems = []
    for number, row in table.rows.items():
        cells = ["" if i in comment_columns else _FORMULA_ESCAPE.sub("", cell) for i, cell in enumerate(row)]
        patient = "" if patient_column is None else cells[patient_column]
        case_id = patient if case_column is None else cells[case_column]
        paths = {index: cell for index, cell in enumerate(cells) if VOLUME_SUFFIX.search(cell)}
        invalid_cells = [
            cell
            for index, (cell, (kind, _)) in enumerate(zip(cells, column_types, strict=False))
            if kind != "other" and index not in paths and simplified(cell) not in _EMPTY_VALUES
        ]
        location = f"{path}, row {number}"
        if not paths and not invalid_cells and sum(map(bool, cells)) <= 1 and (not case_id or " " in case_id):
            continue  # a comment
        if invalid_cells or not paths:
            cause = f"has {listing(invalid_cells) or 'nothing'} where a NIfTI, NRRD or MHA file belongs"
            problems.append(Problem(location, cause, "Correct the row, or remove it"))
        elif len(cells) > len(table.header):
            remedy = "Quote cells that hold the separator"
            problems.append(Problem(location, "has more cells than the header", remedy))
        elif not _VALID_ID.fullmatch(case_id):
            problems.append(
                Problem(location, f"has the ID {case_id!r}", "Give an ID that can be a file's name")
            )
        elif patient_column is not None and not patient:
            problems.append(Problem(location, "names no patient", "Fill it in, since folds depend on it"))
        elif _CONTROL_CHARACTER.search(patient):
            problems.append(
                Problem(location, f"has the patient {patient!r}", "Remove its control characters")
            )
        else:
            key = (
                get_dataset_key(case_id) if known_patient(case_id, task) else (*table_key, case_id.casefold())
            )
            files_by_row[number] = [
                CaseFile(
                    path.parent / Path(entry.replace("\\", "/")).expanduser(),
                    case_id,
                    *column_types[index],
                    patient=patient.upper() or None,
                    case_key=key,
                    ignore_reason="is in an unknown column",
                )
                for index, cell in paths.items()
                for entry in cell.split(_PATH_SEPARATOR)
            ]
    if problems := problems + list(_find_shared_entries(path, files_by_row, task)):
        raise InputError(*problems)
    return [file for files in files_by_row.values() for file in files]


def write_path_table(
    path: Path, cases: Sequence[Case], patients: Mapping[str, str], ignored_files: Sequence[CaseFile]
) -> None:
    """Write `cases` as `read_path_table` reads them, then one comment row for each of `ignored_files`."""
    table_directory = path.resolve().parent

    def format_path(file: CaseFile) -> str:
        return os.path.relpath(file.path.parent.resolve() / file.path.name, table_directory)

    def get_title(file: CaseFile) -> str:
        mask_title = "mask" if file.kind == "mask" else _AUTOMATIC_MASK_COLUMN
        return _FRAME_SEPARATOR.join(file.sequences) if file.kind == "image" else mask_title

    used_titles = sorted({get_title(file) for case in cases for file in case.files} - {"", "mask"})
    titles = list(dict.fromkeys(["t1n", "t1c", "t2w", "t2f", *used_titles, "mask"]))
    rows = [
        [case.id, patients[case.id]]
        + [
            _PATH_SEPARATOR.join(format_path(f) for f in case.files if get_title(f) == title)
            for title in titles
        ]
        + ["", ""]
        for case in cases
    ]
    rows += [[""] * (len(titles) + 2) + [format_path(file), file.ignore_reason] for file in ignored_files]
    write_csv(path, ["case", "patient", *titles, *_COMMENT_COLUMNS], rows)


def _is_header(cells: list[str], parser: NameParser) -> bool:
    has_id = any(p.fullmatch(simplified(c)) for c in cells for p in (_CASE_COLUMN, _PATIENT_COLUMN))
    return has_id and any(_get_column_type(cell, parser)[0] == "image" for cell in cells)


def _get_column_type(title: str, parser: NameParser) -> FileType:
    name = _PATH_TERM.sub("", title)
    if _MASK_COLUMN.fullmatch(simplified(name)):
        return "mask", ()
    if name == _AUTOMATIC_MASK_COLUMN:
        return "automatic mask", ()
    if file_type := parser.get_file_type(name):
        return file_type
    frame_types = [parser.get_file_type(frame) for frame in name.split(_FRAME_SEPARATOR)]
    sequences = tuple(sequence for frame_type in frame_types if frame_type for sequence in frame_type[1])
    return ("image", sequences) if len(sequences) == len(frame_types) else ("other", ())


def _find_column(path: Path, header: Sequence[str], pattern: re.Pattern[str]) -> int | None:
    indices = [index for index, title in enumerate(header) if pattern.fullmatch(simplified(title))]
    if len(indices) > 1:
        titles = listing(header[index] for index in indices)
        raise InputError.at(path, f"has columns that mean the same: {titles}", "Keep one of them")
    return indices[0] if indices else None


def _find_shared_entries(
    path: Path, files_by_row: Mapping[int, Sequence[CaseFile]], task: Task | None
) -> Iterator[Problem]:
    """Yield a problem for each row that has a case ID or a file of another patient's row."""
    owners: dict[tuple[str, str], tuple[int, str]] = {}
    for number, files in files_by_row.items():
        patient = files[0].patient or patient_of(files[0].case, task)
        entries = {("case", files[0].case.casefold()): files[0].case}
        entries |= {("file", os.path.realpath(f.path)): str(f.path) for f in files if f.kind != "other"}
        for entry, text in entries.items():
            first_number, first_patient = owners.setdefault(entry, (number, patient))
            if first_patient != patient:
                cause = f"has the {entry[0]} {text}, which row {first_number} gives to another patient"
                yield Problem(f"{path}, row {number}", cause, "Correct one of the two rows")
                break
