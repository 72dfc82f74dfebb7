"""Time the search for cases in directory trees of empty files, on a cohort and on ten times as much."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from table import Row, print_table

from nnunet_ext.cohorts import find_cases

CASE_COUNTS = (2_000, 20_000)
FILE_TYPES = ("t1n", "t1c", "t2w", "t2f", "seg")
LAYOUTS = {
    "BraTS's layout": "BraTS-GLI-{index:05d}-000/BraTS-GLI-{index:05d}-000-{file_type}",
    "one directory": "P{index}_{file_type}",
    "`PATIENT/VISIT/`": "P{patient}/2021-03-1{visit}/{file_type}",
}


def time_discovery(pattern: str, case_count: int) -> float:
    """Return the least CPU time of three searches, in seconds."""
    with tempfile.TemporaryDirectory() as root:
        for index in range(case_count):
            for file_type in FILE_TYPES:
                name = pattern.format(index=index, patient=index // 2, visit=index % 2, file_type=file_type)
                path = Path(root, f"{name}.nii.gz")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
        durations = []
        for _ in range(3):
            start = time.process_time()
            assert len(find_cases(root)) == case_count
            durations.append(time.process_time() - start)
        return min(durations)


def measure_layouts() -> Iterator[Row]:
    for layout, pattern in LAYOUTS.items():
        for case_count in CASE_COUNTS:
            yield Row(f"Finding {case_count:,} cases in {layout}", time_discovery(pattern, case_count))


if __name__ == "__main__":
    print_table(measure_layouts())
