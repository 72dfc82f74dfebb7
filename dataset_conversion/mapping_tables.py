"""The BraTS organisers' tables of which subject had which name in which collection."""

import re
from collections.abc import Mapping
from pathlib import Path

from nnunet_ext.errors import InputError
from nnunet_ext.names import simplified
from nnunet_ext.tables import read_table
from nnunet_ext.tasks import known_patient

_EDITION = re.compile(r"brats(20\d\d)(subject|patient|case)?(id)?")
_NO_ENTRY = ("", "na", "none", "nan")


def listed_for_training(path: Path, patients: Mapping[str, str]) -> list[str]:
    """Of the cases in `patients`, those that the table's newest BraTS edition has under another name.

    Where the table has a column for the segmentation task's cohort, only its training rows count.
    """

    def is_header(cells: list[str]) -> bool:
        return sum(map(bool, cells)) > 1 and any(_EDITION.fullmatch(simplified(cell)) for cell in cells)

    remedy = "Give a table with a column such as BraTS2021 and others of IDs, or one from `check --table`"
    table = read_table(path, is_header, remedy)
    titles = list(map(simplified, table.header))
    newest = max(
        (match[1], index) for index, title in enumerate(titles) if (match := _EDITION.fullmatch(title))
    )[1]
    others = [i for i, title in enumerate(titles) if i != newest and ("id" in title or "brats" in title)]
    cohort = next(
        (i for i, title in enumerate(titles) if "segmentation" in title and "cohort" in title), None
    )

    listed, trained_on = set(), set()
    for cells in table.rows.values():
        names = [cells[index] for index in others if simplified(cells[index]) not in _NO_ENTRY]
        keys = {key for name in names for key in (name.upper(), known_patient(name)) if key}
        listed |= keys
        if simplified(cells[newest]) not in _NO_ENTRY and (
            cohort is None or "train" in cells[cohort].lower()
        ):
            trained_on |= keys

    def among(keys: set[str]) -> set[str]:
        return {patient for case, patient in patients.items() if case.upper() in keys or patient in keys}

    if not among(listed):
        cause = f"lists none of these cases by a name other than {table.header[newest]}"
        remedy = "Give the table that lists them, or give the BraTS data set itself, to compare the scans"
        raise InputError.at(path, cause, remedy)
    seen = among(trained_on)
    return [case for case, patient in patients.items() if patient in seen]
