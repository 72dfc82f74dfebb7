"""Derive case IDs and patients from the positions of cases in a directory tree."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from nnunet_ext.cases.case import CaseFile
from nnunet_ext.cases.grouping import DATE
from nnunet_ext.cases.sequence_names import SEPARATORS
from nnunet_ext.tasks import Task, known_patient, patient_of

Components = tuple[str, ...]

# Words after a number may name a visit, as in `P1_pre` and `P1_post`. Grouping too much leaks nothing.
_VISIT_SUFFIX = re.compile(r"(?<=\d)([-_. ][^\W\d_]+)+$")


@dataclass(frozen=True)
class CaseLocation:
    directories: Components
    """The directories below the source, without those that only sort files by type."""
    components: Components
    """`directories`, followed by the files' prefix unless a directory has that name."""
    explicit_id: str | None
    """The case ID in the file names."""


def get_dataset_key(case_id: str) -> Components:
    """Return the `case_key` of a complete dataset ID, which is the same in every directory and table."""
    return "", case_id.casefold()


def assign_identities(
    locations: Sequence[CaseLocation], level: int, source_name: str, task: Task | None
) -> list[tuple[str, str | None]]:
    """Return the case ID and the patient of each location. The patient is None if the ID implies it.

    `level` is the result of `find_patient_level` for all cases of the source.
    """
    paths = [
        location.components[min(level, len(location.components) - 1) :] or (source_name,)
        for location in locations
    ]
    case_counts = Counter(path[0] for path in set(paths))
    id_counts = Counter(explicit_id for explicit_id, _ in {(c.explicit_id, c.components) for c in locations})
    identities: list[tuple[str, str | None]] = []
    for location, path in zip(locations, paths, strict=True):
        known = [(index, p) for index, name in enumerate(path[:-1]) if (p := known_patient(name, task))]
        if known:
            identities.append((location.explicit_id or "_".join(path[known[0][0] :]), known[0][1]))
            continue
        case_id = location.explicit_id or "_".join(path)
        is_only_case = case_counts[path[0]] == 1 and id_counts[location.explicit_id] == 1
        name = case_id if location.explicit_id and is_only_case else path[0]
        # A date identifies an examination, never a patient.
        name = _VISIT_SUFFIX.sub("", DATE.sub("", name).strip(SEPARATORS)) or source_name
        identities.append((case_id, None if name == case_id else patient_of(name, task)))
    return identities


def find_patient_level(locations: Sequence[CaseLocation]) -> int:
    """Return the index of the path component that names the patient: the first that is no wrapper."""
    level = 0
    while _is_wrapper_level(locations, level):
        level += 1
    return level


def _is_wrapper_level(locations: Sequence[CaseLocation], level: int) -> bool:
    """Test whether one directory at `level` holds all cases and is not their patient, as in a download.

    Several directories count as patients, because no structure tells sites from patients with many visits.
    """
    if len({location.components[: level + 1] for location in locations}) != 1:
        return False
    return all(
        len(location.components) > level + 1
        and not DATE.fullmatch(location.components[level + 1])
        and (location.explicit_id or len(location.directories) > level + 2)
        and location.components[level].casefold() not in (location.explicit_id or "").casefold()
        for location in locations
    )


def make_ids_unique(files: Iterable[CaseFile], task: Task | None) -> list[CaseFile]:
    """Give all files of one `case_key` one ID, and prepend directory names where two keys share an ID."""
    files = list(files)
    first_files: dict[Components, CaseFile] = {}
    for file in files:
        # Overlapping sources reach one case at several depths, and the outermost knows its patient.
        first = first_files.setdefault(file.case_key, file)
        if file.patient and not first.patient:
            first_files[file.case_key] = file
    first_files.pop((), None)
    keys_by_id = defaultdict(list)
    for key, file in first_files.items():
        keys_by_id[file.case.casefold()].append(key)
    identities = {key: (file.case, file.patient) for key, file in first_files.items()}
    used_ids = set(keys_by_id)
    for case_id, keys in keys_by_id.items():
        if len(keys) > 1:
            for key, new_id in zip(keys, _qualify_id(case_id, keys, used_ids), strict=True):
                old_id, patient = identities[key]
                identities[key] = new_id, patient or patient_of(old_id, task)
                used_ids.add(new_id.casefold())
    for index, file in enumerate(files):
        if file.case_key and (identity := identities[file.case_key]) != (file.case, file.patient):
            files[index] = replace(file, case=identity[0], patient=identity[1])
    return files


def _qualify_id(case_id: str, keys: Sequence[Components], used_ids: set[str]) -> list[str]:
    """Return the shortest suffixes of `keys` that contain `case_id` and are unique."""
    for length in range(2, max(map(len, keys)) + 1):
        candidates = ["_".join(key[-length:]) for key in keys]
        folded = {candidate.casefold() for candidate in candidates}
        if len(folded) == len(keys) and used_ids.isdisjoint(folded) and all(case_id in c for c in folded):
            return candidates
    return [f"{case_id}~{number}" for number in range(1, len(keys) + 1)]
