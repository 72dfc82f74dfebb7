"""Parse a file name into a prefix and a sequence or mask type."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from nnunet_ext.cases.case import Kind
from nnunet_ext.names import sequence_name, simplified
from nnunet_ext.tasks import Task, builtin_tasks

VOLUME_SUFFIX = re.compile(r"\.(nii(\.gz)?|(seg\.)?nrrd|nhdr|mh[ad]|(hdr|img)(\.gz)?)$", re.IGNORECASE)
NIFTI_SUFFIX = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
SEPARATORS = "-_. "
TOKEN = re.compile(r"[^-_. ]+")
BIDS_ID = re.compile(r"sub-[a-z0-9]+(_ses-[a-z0-9]+)?(?=(_[a-z]+-[a-z0-9]+)*$)", re.IGNORECASE)
REFERENCE_SUFFIXES = ("gt", "ref", "reference", "label", "mask", "segmentation")

# A kind of file, and its sequences.
FileType = tuple[Kind, tuple[str, ...]]


def _compile_terms(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z0-9])(?:{pattern})(?![a-z0-9])", re.IGNORECASE)


# These terms decide the sequence of a series description. They never decide its case.
_T1 = _compile_terms(r"([23]d)?t1(w|n|c|ce|w?gd|pre|post)?|[se]t1w")
_T2 = _compile_terms(r"([23]d)?t2w?|[se]t2w")
_FLAIR = _compile_terms(r"([23]d|e?t2w?|e)?flair[a-z0-9]*|t2f|dark[-_ ]?fluid|da-fl")
_AGENT = "cont|contrast|gd|gad|gado|gadolinium|km|ce"
_CONTRAST = _compile_terms(rf"t1(c|ce|w?gd|post)|post(?![-_ ]*op)|(post)?({_AGENT})|(?<=\+)c|c(?=\+)")
_NO_CONTRAST = _compile_terms(rf"(pre|non?|without|w/?o|ohne|sans)[-_ ]*({_AGENT})")
# `-C` means "without contrast" at some sites, and is a separator and "contrast" at others.
_MINUS_C = _compile_terms(r"t1w? ?-c")
_SINGLE_C = _compile_terms("c")
_INVERSION = _compile_terms("tirm|stir|ir")
_OTHER_IMAGE = re.compile(
    r"\*|star(?![a-z])|mask|label|(?<![a-z])(seg|pred|subtr)|(?<![a-z0-9])"
    r"(map|adc|dwi|dti|swi|dsc|dce|perf|perfusion|sub|roi|gt|localizer|scout|survey|unstripped)(?![a-z0-9])",
    re.IGNORECASE,
)
_GRADIENT_ECHO = _compile_terms("gre|ffe|fl2d|hemo")


@dataclass(frozen=True, slots=True)
class ParsedName:
    path: Path
    stem: str
    prefix: str
    """The text before the sequence or mask type. It may hold a case ID."""
    kind: Kind
    sequences: tuple[str, ...] = ()
    is_inferred: bool = False
    """Whether the sequence comes from a series description, and not from an exact suffix."""
    is_standard: bool = True
    """Whether the name is `PREFIX_TYPE`, with a type of one token."""


class AmbiguousSequenceError(ValueError):
    """A series description fits several sequences."""


def get_stem(name: str) -> str:
    return VOLUME_SUFFIX.sub("", name)


def classify_description(description: str) -> str | None:
    """Return the sequence of a series description such as `AX_T2_PROPELLER`, or None for another image.

    Raises `AmbiguousSequenceError` if it fits several.
    """
    is_t1, is_t2, is_flair = (bool(term.search(description)) for term in (_T1, _T2, _FLAIR))
    if _OTHER_IMAGE.search(description) or not (is_t1 or is_t2 or is_flair):
        return None
    if is_t1 and (is_t2 or is_flair):
        raise AmbiguousSequenceError(f"could be T1-weighted or {'t2f' if is_flair else 't2w'}")
    if is_flair:
        return "t2f"
    if is_t2:
        if _INVERSION.search(description):
            raise AmbiguousSequenceError("could be t2w or t2f")
        return None if _GRADIENT_ECHO.search(description) else "t2w"
    if _CONTRAST.search(_NO_CONTRAST.sub("", description)):
        return "t1c"
    if _SINGLE_C.search(description):
        raise AmbiguousSequenceError("could be t1n or t1c")
    return "t1n"


class NameParser:
    """Parses names with the suffixes of `task` and of the built-in tasks.

    A name that ends in one of `generic_suffixes` gets a prefix too, but keeps the kind "other".
    """

    def __init__(self, task: Task | None, generic_suffixes: Iterable[str] = ()) -> None:
        self._tasks = [*builtin_tasks().values(), *([task] if task else [])]
        self._types: dict[str, FileType] = dict.fromkeys(generic_suffixes, ("other", ()))
        self._custom_suffixes = {suffix.casefold() for suffix in (task.endings if task else ())}
        for known in self._tasks:
            self._types |= dict.fromkeys(map(simplified, known.automatic_masks), ("automatic mask", ()))
            self._types |= dict.fromkeys(map(simplified, known.masks), ("mask", ()))
            for suffix, name in ({name: name for name in known.sequences} | known.endings).items():
                self._types[sequence_name(suffix)] = "image", (sequence_name(name),)
        self._max_token_count = 1 + max(3, *map(len, map(TOKEN.findall, self._list_suffixes())))
        self.get_file_type = cache(self._get_file_type)

    def _list_suffixes(self) -> list[str]:
        return [s for task in self._tasks for s in (*task.masks, *task.automatic_masks, *task.endings)]

    def _get_file_type(self, suffix: str) -> FileType | None:
        if _MINUS_C.fullmatch(suffix) and suffix.casefold() not in self._custom_suffixes:
            return None
        return self._types.get(sequence_name(suffix))

    def get_frames(self, case_id: str) -> tuple[str, ...]:
        """Return the sequences of a 4D file whose whole name is `case_id`."""
        matching = (task for task in reversed(self._tasks) if not task.case_ids or task.patient(case_id))
        return next((task.frames for task in matching), ())

    def parse_suffix(self, path: Path, stem: str) -> ParsedName | None:
        """Parse a name that ends in a sequence or mask type."""
        is_segmentation = path.name.lower().endswith(".seg.nrrd")
        tokens = list(TOKEN.finditer(stem))[-self._max_token_count :]
        # The longest suffix is tried first, so that `T2_FLAIR` is not the FLAIR of a case `T2`.
        for token in tokens:
            suffix = stem[token.start() :]
            file_type = self.get_file_type(suffix)
            if is_segmentation and (file_type or simplified(suffix) in REFERENCE_SUFFIXES):
                file_type = "mask", ()
            if file_type:
                prefix = stem[: token.start()].rstrip(SEPARATORS)
                is_standard = token is tokens[-1] or file_type[0] != "image"
                return _parse_bids(ParsedName(path, stem, prefix, *file_type, is_standard=is_standard))
        return ParsedName(path, stem, stem, "mask") if is_segmentation else None


def parse_description(path: Path, stem: str) -> ParsedName | None:
    """Parse a name that has a sequence term followed by free text."""
    starts = [match.start() for term in (_T1, _T2, _FLAIR) if (match := term.search(stem))]
    if not starts or not (sequence := classify_description(stem[min(starts) :])):
        return None
    prefix = stem[: min(starts)].rstrip(SEPARATORS)
    return ParsedName(path, stem, prefix, "image", (sequence,), is_inferred=True, is_standard=False)


def find_partial_matches(names: Iterable[ParsedName]) -> list[ParsedName]:
    """Find the names of one directory, such as `T1_FLAIR`, whose suffix is only a part of their description.

    In `P1_T1_FLAIR`, `T1` is a time point instead if another file has the prefix `P1_T1`.
    """
    names = list(names)
    prefix_counts = Counter(name.prefix for name in names)
    return [
        name
        for name in names
        if name.sequences == ("t2f",) and prefix_counts[name.prefix] == 1
        if _T1.search(name.prefix) or _T2.search(name.prefix)
    ]


def _parse_bids(name: ParsedName) -> ParsedName:
    """Reduce a BIDS prefix to subject and session. The other entities describe the image."""
    match = BIDS_ID.match(name.prefix)
    if not match or match[0] == name.prefix:
        return name
    entities = dict(entity.split("-") for entity in name.prefix[match.end() + 1 :].lower().split("_"))
    if name.kind != "image" and "brain" in entities.values():
        return name
    agent, sequences = entities.pop("ce", "none"), name.sequences
    has_contrast = not agent.startswith(("no", "pre", "native", "false"))
    if sequences == ("t1n",) and (has_contrast or _CONTRAST.search(entities.get("acq", ""))):
        sequences = ("t1c",)
    is_inferred = bool(entities) or (has_contrast and sequences != ("t1c",))
    return ParsedName(name.path, name.stem, match[0], name.kind, sequences, is_inferred)
