"""`split.json`: the subtypes, folds and test cases that `split` chose for a data set."""

from pathlib import Path
from typing import Self

from nnunet_ext.postprocessing.subtypes import Subtypes
from nnunet_ext.storage import StoredRecord, read_json, validated

SPLIT_RECORD = "split.json"


class SplitRecord(StoredRecord):
    """Written before any file moves, so that it also tells an interrupted run what is left to do."""

    made_from: str | None = None
    """A digest of the options and the files. It is absent if a case failed, so that a rerun tries again."""
    folds: list[list[str]]
    test_cases: list[str]
    subtypes: dict[str, int]
    no_subtype: dict[str, str]
    fitted: Subtypes | None = None

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        path = folder / SPLIT_RECORD
        return validated(cls, read_json(path), path, "Delete it, and split again") if path.is_file() else None
