"""Telling which case a prediction is for, whatever surrounds the ID in its name."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

from nnunet_ext.cases.sequence_names import get_stem
from nnunet_ext.masks import MaskFile
from nnunet_ext.tasks import known_patient

Words = tuple[str, ...]

_WORD = re.compile(r"[^\W\d_]+|\d+")
_LONG_NUMBER = re.compile(r"\d{4}")


def pair_with_cases(
    masks: Mapping[str, MaskFile], cases: Iterable[str]
) -> tuple[dict[str, MaskFile], list[str]]:
    """Return the masks by the IDs in `cases`, and the names of those that fit none, or several.

    A name fits if it holds the ID's words, or just the numbers that end a BraTS ID, as in `SEG-00217-000`.
    """
    exact = {case.casefold(): case for case in cases}
    by_words: dict[Words, list[str]] = defaultdict(list)
    for whole in exact.values():
        by_words[_words(whole)].append(whole)
        if known_patient(whole) and (numbers := re.search(r"\d{4,5}(-\d+)?$", whole)):
            by_words[_words(numbers[0])].append(whole)

    def case_of(mask: MaskFile) -> str | None:
        # `ID_baseline` is a visit if a case has that name, and otherwise a variant of `ID`.
        stem = get_stem(mask.paths[0].name).casefold()
        if stem in exact and mask.case.casefold() in stem:
            return exact[stem]
        if mask.case.casefold() in exact or known_patient(mask.case):
            return exact.get(mask.case.casefold())  # a whole ID of another data set is not a variant
        for runs in _runs(mask.case):
            if found := {case for run in runs for case in by_words.get(run, [])}:
                return found.pop() if len(found) == 1 else None
        return None

    fits = {name: case for name, mask in masks.items() if (case := case_of(mask))}
    for name in _doubtful({name: case for name, case in fits.items() if not known_patient(case)}, masks):
        del fits[name]
    paired: dict[str, MaskFile] = {}
    for name, case in fits.items():
        earlier = paired[case].paths if case in paired else ()
        paired[case] = replace(masks[name], case=case, paths=earlier + masks[name].paths)
    return paired, [name for name in masks if name not in fits]


def _doubtful(fits: Mapping[str, str], masks: Mapping[str, MaskFile]) -> list[str]:
    """`Pat1 followup` holds the ID `Pat1`, but is another scan. A model's mark is the same on every name."""
    rests = {name: Counter(_words(name)) - Counter(_words(case)) for name, case in fits.items()}
    marks = {name: frozenset(word for word in rest if not word.isdecimal()) for name, rest in rests.items()}
    is_uniform = len(set(marks.values())) == 1
    return [name for name, mark in marks.items() if mark and (masks[name].is_named_by_us or not is_uniform)]


def _words(name: str) -> Words:
    return tuple(_WORD.findall(name.casefold()))


def _runs(name: str) -> Iterator[list[Words]]:
    """The runs of words that could be an ID, grouped by length, longest first.

    A separator must set one off, unless it starts with a long number. One that a number follows is only the
    start of some other ID.
    """
    name = name.casefold()
    words = list(_WORD.finditer(name))
    starts = {
        i
        for i, word in enumerate(words)
        if not i or words[i - 1].end() < word.start() or _LONG_NUMBER.match(word[0])
    }
    ends = {
        i + 1
        for i, (word, after) in enumerate(pairwise(words))
        if word.end() < after.start() and not after[0].isdecimal()
    }
    ends.add(len(words))
    for length in range(len(words), 0, -1):
        yield [tuple(word[0] for word in words[i : i + length]) for i in starts if i + length in ends]
