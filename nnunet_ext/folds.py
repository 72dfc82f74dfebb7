"""Cross-validation folds that never part a patient's scans."""

import logging
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence

from nnunet_ext.errors import listing

log = logging.getLogger(__name__)

FOLD_COUNT = 5
SPLITS = "splits_final.json"
# Cases without a subtype are shared out like one more.
_NO_SUBTYPE = -1


def patient_folds(patients: Mapping[str, str], subtypes: Mapping[str, int] | None = None) -> list[list[str]]:
    """Deal cases, given with their patients, into five even folds, or into fewer if patients are fewer.

    Each fold gets its share of every subtype. The result depends on the names alone, not on their order.
    """
    groups = _shuffled_groups(patients, subtypes or {})
    folds: list[dict[str, int]] = [{} for _ in groups[:FOLD_COUNT]]
    counts = [Counter[int]() for _ in folds]
    for group in sorted(groups, key=lambda group: (-len(group), min(group.values()))):
        crowding = [
            (sum(count[subtype] for subtype in group.values()), len(fold))
            for fold, count in zip(folds, counts, strict=True)
        ]
        emptiest = crowding.index(min(crowding))
        folds[emptiest] |= group
        counts[emptiest].update(group.values())
    return [sorted(fold) for fold in folds]


def held_out_cases(
    patients: Mapping[str, str], subtypes: Mapping[str, int], fraction: float, test_patients: Collection[str]
) -> list[str]:
    """The cases of `test_patients`, and of as many more as come nearest to `fraction` of each subtype."""
    groups = _shuffled_groups(patients, subtypes)
    totals = Counter(subtype for group in groups for subtype in group.values())
    held = {case: subtypes.get(case, _NO_SUBTYPE) for case in patients if patients[case] in test_patients}
    counts = Counter(held.values())

    def crowding(group: dict[str, int]) -> float:
        """The share of its subtypes that would be held out, halfway through taking this patient."""
        return max((counts[subtype] + len(group) / 2) / totals[subtype] for subtype in group.values())

    # Patients of one kind are interchangeable. Their turn in the shuffle decides between kinds that all fit.
    waiting = defaultdict(list)
    for turn, group in enumerate(groups):
        if held.keys().isdisjoint(group):
            waiting[tuple(sorted(group.values()))].append((turn, group))
    while fitting := [
        queue
        for kind, queue in waiting.items()
        if queue and (len(held) + len(kind) / 2 < fraction * len(patients) or (fraction and not held))
    ]:
        _, group = min(fitting, key=lambda queue: (max(crowding(queue[0][1]), fraction), queue[0][0])).pop(0)
        held |= group
        counts.update(group.values())
    return sorted(held)


def _shuffled_groups(patients: Mapping[str, str], subtypes: Mapping[str, int]) -> list[dict[str, int]]:
    """For each patient, the subtype of each case."""
    groups = cases_by_patient(patients)
    random.Random(0).shuffle(groups)
    return [{case: subtypes.get(case, _NO_SUBTYPE) for case in group} for group in groups]


def nnunet_splits(folds: Sequence[list[str]]) -> list[dict[str, list[str]]]:
    """The content of nnU-Net's `splits_final.json`."""
    cases = {case for fold in folds for case in fold}
    return [{"train": sorted(cases.difference(fold)), "val": fold} for fold in folds]


def warn_of_few_folds(count: int) -> None:
    if 0 < count < FOLD_COUNT:
        trainable = f"folds 0 to {count - 1}" if count > 1 else "the fold `all`"
        log.warning("Five folds need five labelled patients. With %d, train only %s.", count, trainable)


def cases_by_patient(patients: Mapping[str, str]) -> list[list[str]]:
    groups = defaultdict(list)
    for case in sorted(patients):
        groups[patients[case]].append(case)
    return list(groups.values())


def leaked_cases(validated_in: Mapping[str, Hashable], patients: Mapping[str, str]) -> set[str]:
    """The validation cases whose patient has another scan outside their fold, which was then trained on.

    nnU-Net's own folds ignore patients. `patients` covers the whole data set.
    """
    parted = (group for group in cases_by_patient(patients) if len(set(map(validated_in.get, group))) > 1)
    if leaked := validated_in.keys() & {case for group in parted for case in group}:
        log.warning(
            "Left out, as their patients' other scans were trained on: %s.", listing(sorted(leaked), 3)
        )
    return leaked


def merged_patients(patients: Mapping[str, str], repeats: Mapping[str, str]) -> dict[str, str]:
    """Each case's patient, once the names that share a scan count as one."""
    alias: dict[str, str] = {}

    def resolved(patient: str) -> str:
        while patient in alias:
            patient = alias[patient]
        return patient

    for pair in repeats.items():
        kept, *dropped = sorted({resolved(patients[case]) for case in pair})
        alias |= dict.fromkeys(dropped, kept)
    return {case: resolved(patient) for case, patient in patients.items()}
