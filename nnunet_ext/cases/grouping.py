"""Group the files of one directory into cases, by what their names have in common."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnunet_ext.cases.sequence_names import TOKEN, AmbiguousSequenceError, ParsedName, classify_description

DATE = re.compile(
    r"(?<!\d)((19|20)\d\d([-_.]?)(0[1-9]|1[0-2])\3[0-3]\d([-_T]?\d{6})?|\d\d[-_.]\d\d[-_.](19|20)\d\d)(?!\d)"
)
# A number with a unit, as in `3D` or `1mm`, is an acquisition parameter.
_IDENTIFIER = re.compile(r"(?!\d(d|t)$|\d+mm$).*\d", re.IGNORECASE)
# Philips numbers its series 101, 201 and so on.
_SERIES_NUMBER = re.compile(r"\d{1,3}|\d\d01")
# Any other token could be a patient's name, so a term that is missing here only splits a case.
_ACQUISITION_TERM = re.compile(
    r"ax|axial|tra|sag|sagittal|cor|coronal|[23]d|\d+mm|brain|head|mri?"
    r"|[ft]?se|frfse|fs|fspgr|mprage|bravo|cube|space|pre|post|gd|gad|\+c|c\+",
    re.IGNORECASE,
)


def group_names(names: Sequence[ParsedName]) -> list[list[ParsedName]]:
    """Return one list for each case. All names in a list have the same `prefix`, which may be empty."""
    groups: dict[str, list[ParsedName]] = defaultdict(list)
    for name in _attach_masks(list(_merge_series(names))):
        groups[name.prefix.casefold()].append(name)
    return list(groups.values())


def has_identifier(text: str) -> bool:
    return any(map(_IDENTIFIER.match, TOKEN.findall(text)))


def find_conflicting_names(names: Sequence[ParsedName]) -> list[ParsedName]:
    """Find the series of one case whose descriptions hold different IDs or dates: `t1_P1` and `t2_P2`."""
    if len(names) < 2:
        return []
    descriptions = {name: name.stem[len(name.prefix) :].casefold() for name in names if name.is_inferred}
    tokens = {name: TOKEN.findall(DATE.sub("", text)) for name, text in descriptions.items()}
    token_counts = Counter(token for name_tokens in tokens.values() for token in set(name_tokens))
    identifiers = {
        name: frozenset(match[0] for match in DATE.finditer(text))
        | {
            token
            for token in tokens[name]
            if _IDENTIFIER.match(token) and not classify_description(token)
            if token_counts[token] > 1 or not _SERIES_NUMBER.fullmatch(token)
        }
        for name, text in descriptions.items()
    }
    marked = {name: value for name, value in identifiers.items() if value}
    largest = max(marked.values(), key=len, default=frozenset())
    return [] if all(value <= largest for value in marked.values()) else list(marked)


def _merge_series(names: Sequence[ParsedName]) -> Iterator[ParsedName]:
    """Give one prefix to series whose prefixes differ only in series numbers and acquisition terms."""
    id_by_prefix = {prefix: _remove_acquisition_terms(prefix) for prefix in {name.prefix for name in names}}
    id_counts = Counter(id_by_prefix[name.prefix] for name in names)
    candidates = defaultdict(list)
    for name in names:
        if name.kind != "image":
            yield name
            continue
        case_id = id_by_prefix[name.prefix]
        is_series_number = id_counts[case_id] == 1 and _SERIES_NUMBER.fullmatch(case_id)
        candidates["" if is_series_number else case_id.casefold()].append(name)
    for images in candidates.values():
        yield from _merge_prefixes(images) or images


def _remove_acquisition_terms(prefix: str) -> str:
    """Return `prefix` without the acquisition terms at its end: `Ann` for `Ann_Sag_3D`."""
    ends = [token.end() for token in TOKEN.finditer(prefix) if not _ACQUISITION_TERM.fullmatch(token[0])]
    return prefix[: max(ends, default=0)]


def _merge_prefixes(images: Sequence[ParsedName]) -> list[ParsedName] | None:
    """Return None if the prefixes could be case IDs: all names are standard, or a sequence repeats."""
    if len({name.prefix.casefold() for name in images}) == 1:
        return None
    if all(name.is_standard for name in images):
        return None
    prefix = _get_common_prefix([name.prefix for name in images])
    merged = []
    prefix_by_sequence: dict[tuple[str, ...], str] = {}
    for name in images:
        sequences = name.sequences
        if sequences == ("t1n",):  # the contrast term may precede `T1`
            try:
                sequences = (classify_description(name.stem[len(prefix) :]) or "t1n",)
            except AmbiguousSequenceError:
                return None
        if prefix_by_sequence.setdefault(sequences, name.prefix.casefold()) != name.prefix.casefold():
            return None
        merged.append(replace(name, prefix=prefix, sequences=sequences, is_standard=False))
    return merged


def _get_common_prefix(prefixes: Sequence[str]) -> str:
    end = 0
    for tokens in zip(*map(TOKEN.finditer, prefixes), strict=False):
        if len({token[0].casefold() for token in tokens}) > 1:
            break
        end = tokens[0].end()
    return prefixes[0][:end]


def _attach_masks(names: Sequence[ParsedName]) -> Iterator[ParsedName]:
    """Join `ID_mask` with `ID_brain_t1c`, and `seg` with `ID_t1c`, if no other images match the mask."""
    image_prefixes = {name.prefix.casefold(): name.prefix for name in names if name.kind == "image"}
    mask_prefixes = {name.prefix.casefold(): name.prefix for name in names if name.kind != "image"}
    extensions = defaultdict(list)
    for prefix in image_prefixes:
        for end in [0, *(token.end() for token in TOKEN.finditer(prefix))]:
            extensions[prefix[:end]].append(prefix)
    renamed: dict[str, str] = {}
    # A mask with an ID has priority over one without.
    for prefix in sorted(mask_prefixes.keys() - image_prefixes.keys(), key=len, reverse=True):
        matches = extensions[prefix]
        if len(matches) != 1 or matches[0] in mask_prefixes or matches[0] in renamed:
            continue
        if not prefix:
            renamed[prefix] = image_prefixes[matches[0]]
        elif not has_identifier(matches[0][len(prefix) :]):
            renamed[matches[0]] = mask_prefixes[prefix]
    for name in names:
        new_prefix = renamed.get(name.prefix.casefold())
        yield name if new_prefix is None else replace(name, prefix=new_prefix)
