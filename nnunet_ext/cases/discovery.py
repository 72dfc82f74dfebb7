"""Assign each volume under a directory to a case."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from nnunet_ext.cases.case import CaseFile
from nnunet_ext.cases.directory_walk import walk_volumes
from nnunet_ext.cases.grouping import DATE, find_conflicting_names, group_names, has_identifier
from nnunet_ext.cases.identity import (
    CaseLocation,
    Components,
    assign_identities,
    find_patient_level,
    get_dataset_key,
)
from nnunet_ext.cases.sequence_names import (
    BIDS_ID,
    NIFTI_SUFFIX,
    TOKEN,
    AmbiguousSequenceError,
    NameParser,
    ParsedName,
    find_partial_matches,
    get_stem,
    parse_description,
)
from nnunet_ext.dataset_json import IMAGE_FOLDERS, LABEL_FOLDERS, find_dataset_json, read_dataset_json
from nnunet_ext.errors import InputError, listing
from nnunet_ext.names import simplified
from nnunet_ext.storage import PathLike
from nnunet_ext.tasks import Task, known_patient
from nnunet_ext.workspace import VARIABLES

_CHANNEL_SUFFIX = re.compile(r"(.+)_(000\d)")
_NNUNET_DIRECTORIES = IMAGE_FOLDERS + LABEL_FOLDERS
_FILE_TYPE_TERM = re.compile(r"(image|img|label|mask|seg|segmentation)s?|gt", re.IGNORECASE)

# Each path with its stem. Hashing a `Path` is slow, so these are no keys of a mapping.
_Files = Sequence[tuple[Path, str]]


def scan_directory(source: PathLike, task: Task | None, mask_suffixes: Sequence[str] = ()) -> list[CaseFile]:
    """Return every volume under `source`. Pass the result to `make_ids_unique`.

    `mask_suffixes` declares `source` a directory of masks. Names with these suffixes then get their case's
    ID, and `_0001` is no channel number outside `imagesTr` and `imagesTs`.
    """
    root = Path(source)
    directories = dict(walk_volumes(root))
    # nnU-Net's directories hold copies of the scans beside them, so they count only if there are none.
    depth = len(root.parts)
    outside = {
        path: names for path, names in directories.items() if set(VARIABLES).isdisjoint(path.parts[depth:])
    }
    files = _DirectoryScanner(root, task, mask_suffixes).scan(outside)
    if len(outside) < len(directories) and all(file.kind == "other" for file in files):
        return _DirectoryScanner(root, task, mask_suffixes).scan(directories)
    return files


def has_unexplained_number(path: Path) -> bool:
    """Test whether only a task's channel order can tell the sequence of `path`."""
    return bool(_CHANNEL_SUFFIX.fullmatch(get_stem(path.name))) and not find_dataset_json(path.parent)


class _Scope(NamedTuple):
    """The position of a directory. Names are grouped into cases only within one scope."""

    source: Components
    directories: Components
    has_complete_ids: bool
    """Whether nnU-Net's or BIDS's layout makes each prefix a case ID."""


class _DirectoryScanner:
    def __init__(self, root: Path, task: Task | None, mask_suffixes: Sequence[str]) -> None:
        self._root, self._task, self._holds_masks = root, task, bool(mask_suffixes)
        self._resolved_root = root.resolve()
        self._parser = NameParser(task, mask_suffixes)
        self._is_dataset_id = cache(lambda name: bool(known_patient(name, task)))
        self._ignored: list[CaseFile] = []
        self._channel_errors: list[InputError] = []

    def scan(self, directories: Mapping[Path, list[str]]) -> list[CaseFile]:
        names_by_key: dict[Components, list[ParsedName]] = defaultdict(list)
        identities: dict[Components, tuple[str, str | None]] = {}
        # Only the cases without a complete ID depend on the shape of the tree.
        locations: dict[Components, CaseLocation] = {}
        all_locations = []
        for scope, names in self._parse_tree(directories).items():
            groups = [[name] for name in names] if scope.has_complete_ids else group_names(names)
            for group in groups:
                prefix = group[0].prefix
                is_only_group = len(groups) == 1 and not scope.has_complete_ids
                location = _locate_group(group, scope.directories, is_only_group=is_only_group)
                all_locations.append(location)
                name = location.explicit_id or (self._resolved_root.name, *location.components)[-1]
                key: Components
                if self._is_dataset_id(name):
                    key = get_dataset_key(name)
                    identities.setdefault(key, (name, None))
                elif scope.has_complete_ids:
                    key = (*scope.source, *scope.directories, prefix.casefold())
                    identities.setdefault(key, (prefix, None))
                else:
                    key = (*scope.source, *location.components)
                    locations.setdefault(key, location)
                names_by_key[key] += group
        level = find_patient_level(all_locations)
        derived = assign_identities(list(locations.values()), level, self._resolved_root.name, self._task)
        identities = dict(zip(locations, derived, strict=True)) | identities

        files = [
            file
            for key, names in names_by_key.items()
            for file in _select_files(key, *identities[key], names)
        ]
        if self._channel_errors and not any(file.kind == "image" for file in files):
            raise self._channel_errors[0]
        return files + self._ignored

    def _parse_tree(self, directories: Mapping[Path, list[str]]) -> dict[_Scope, list[ParsedName]]:
        parsed: dict[_Scope, list[ParsedName]] = defaultdict(list)
        root_parts = self._resolved_root.parts[1:]
        for directory, file_names in directories.items():
            below_root = directory.parts[len(self._root.parts) :]
            stems = list(map(get_stem, file_names))
            # Kaggle unpacks `ID-t1c.nii.gz` to a directory `ID-t1c.nii`, whose one file has another name.
            if below_root and len(file_names) == 1 and NIFTI_SUFFIX.search(directory.name):
                below_root, stems = below_root[:-1], [get_stem(directory.name)]
            directory_name = (self._resolved_root.name, *below_root)[-1]
            files = [(directory / name, stem) for name, stem in zip(file_names, stems, strict=True)]
            names = self._parse_directory(directory, directory_name, files)
            source = root_parts[:-1] + self._remove_type_directories(root_parts[-1:], names)
            components = self._remove_type_directories(below_root, names)
            for name in names:
                if BIDS_ID.fullmatch(name.prefix):
                    dataset = _find_bids_dataset(source + components, name.prefix)
                    parsed[_Scope(dataset, (), True)].append(name)
                else:
                    parsed[_Scope(source, components, directory_name in _NNUNET_DIRECTORIES)].append(name)
        return parsed

    def _remove_type_directories(self, components: Components, names: Sequence[ParsedName]) -> Components:
        """Drop names such as `labels` or `t1_images`. A `T1` that holds other sequences is a time point."""
        file_types = {(name.kind, name.sequences) for name in names}

        def is_type_directory(component: str) -> bool:
            terms = [token for token in TOKEN.findall(component) if not _FILE_TYPE_TERM.fullmatch(token)]
            is_generic = not terms or component in _NNUNET_DIRECTORIES
            return is_generic or file_types == {self._parser.get_file_type("_".join(terms))}

        return tuple(component for component in components if not is_type_directory(component))

    def _parse_directory(self, directory: Path, directory_name: str, files: _Files) -> list[ParsedName]:
        if directory_name in LABEL_FOLDERS:
            return [ParsedName(path, stem, stem, "mask") for path, stem in files]
        holds_images = directory_name in IMAGE_FOLDERS or not self._holds_masks
        names = self._parse_channels(directory, files) if holds_images else []
        suffixed = [
            (path, stem, self._parser.parse_suffix(path, stem))
            for path, stem in files
            if not (holds_images and _CHANNEL_SUFFIX.fullmatch(stem))
        ]
        partial_stems = {name.stem for name in find_partial_matches(name for _, _, name in suffixed if name)}
        for path, stem, name in suffixed:
            if name and stem not in partial_stems:
                names.append(name)
                continue
            ignored = CaseFile(path, stem, "other")
            try:
                name = parse_description(path, stem)
            except AmbiguousSequenceError as error:
                name, ignored = None, ignored.mark_ignored(f"is ambiguous, and {error}")
            if not name and holds_images and (frames := self._parser.get_frames(stem)):
                name = ParsedName(path, stem, stem, "image", _read_channel_order(directory) or frames)
            if name:
                names.append(name)
            else:
                self._ignored.append(ignored)
        return names

    def _parse_channels(self, directory: Path, files: _Files) -> list[ParsedName]:
        """Parse nnU-Net's `CASE_0000` names. Without a channel order, they are ignored."""
        matches = {path: match for path, stem in files if (match := _CHANNEL_SUFFIX.fullmatch(stem))}
        if not matches:
            return []
        order = _read_channel_order(directory)
        if order is None:
            order = self._task.sequences if self._task else ()
            last_path = max(matches, key=lambda path: matches[path][2])
            if (channel := int(matches[last_path][2])) >= len(order):
                error = _create_channel_error(last_path, channel, order)
                self._channel_errors.append(error)
                reason = "has a channel number, but its directory has no known channel order"
                self._ignored += [
                    CaseFile(path, match[0], "other", ignore_reason=reason) for path, match in matches.items()
                ]
                return []
        return [
            ParsedName(path, match[0], match[1], "image", order[int(match[2]) :][:1])
            for path, match in matches.items()
        ]


def _find_bids_dataset(components: Components, case_id: str) -> Components:
    """Return the directory that a BIDS data set's raw data and derivatives have in common."""
    subject = case_id.casefold().partition("_")[0]
    dataset = tuple(
        takewhile(
            lambda part: part != "derivatives" and part.casefold().partition("_")[0] != subject, components
        )
    )
    return dataset[:-1] if dataset[-1:] == ("rawdata",) else dataset


def _read_channel_order(directory: Path) -> tuple[str, ...] | None:
    path = find_dataset_json(directory)
    return tuple(read_dataset_json(path).sequences) if path else None


def _create_channel_error(path: Path, channel: int, order: Sequence[str]) -> InputError:
    if order:
        cause = f"is channel {channel}, beyond {listing(order)}, so the order is unknown"
        return InputError.at(path, cause, "Name the files after their sequences, as in CASE-t1c.nii.gz")
    remedy = "Keep its dataset.json beside it, or pass --task to take that task's channel order"
    return InputError.at(path.parent, "has channel numbers in place of the sequences' names", remedy)


def _locate_group(
    group: Sequence[ParsedName], directories: Components, *, is_only_group: bool
) -> CaseLocation:
    prefix = group[0].prefix
    if not prefix:
        return CaseLocation(directories, directories, None)
    explicit_id = None if DATE.fullmatch(prefix) else prefix
    if simplified(prefix) in map(simplified, directories):
        return CaseLocation(directories, directories, explicit_id)
    # `AX` in `AX_T1_POST` is a part of the description, unless a number or a mask shows it to be an ID.
    is_description = all(name.kind == "image" for name in group) and not all(n.is_standard for n in group)
    if is_only_group and is_description and not has_identifier(prefix):
        return CaseLocation(directories, directories, None)
    return CaseLocation(directories, (*directories, prefix), explicit_id)


def _select_files(
    key: Components, case_id: str, patient: str | None, names: Sequence[ParsedName]
) -> Iterator[CaseFile]:
    """Yield the files of one case. For each type, an exact suffix has priority, and then NIfTI."""

    def get_rank(name: ParsedName) -> tuple[bool, bool]:
        return name.is_inferred, not NIFTI_SUFFIX.search(name.path.name)

    reasons: dict[Path, str] = {}
    best: dict[object, ParsedName] = {}
    for name in sorted(names, key=get_rank):
        preferred = best.setdefault((name.kind, name.sequences), name)
        if preferred is not name and get_rank(name) > get_rank(preferred):
            reasons[name.path] = f"is an alternative to {preferred.path.name}"
    for name in find_conflicting_names(
        [name for name in names if name.is_inferred and name.path not in reasons]
    ):
        reasons[name.path] = "differs from its directory's other files in an ID or date"
    for name in names:
        if reasons and name.path in reasons:
            yield CaseFile(name.path, name.stem, "other", ignore_reason=reasons[name.path])
        else:
            yield CaseFile(name.path, case_id, name.kind, name.sequences, patient, key, name.is_inferred)
