"""Keep a rule only if it helps patients whom its search has not seen."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from nnunet_ext.evaluation.pieces import Integers
from nnunet_ext.evaluation.statistics import standard_error
from nnunet_ext.folds import FOLD_COUNT, patient_folds
from nnunet_ext.postprocessing.arrays import Floats
from nnunet_ext.postprocessing.forecast import Forecast
from nnunet_ext.postprocessing.rules import Limits
from nnunet_ext.postprocessing.search import NO_GAIN, Method, search

# The levels at which the two stages of a search are tested. Nearly every model gains by losing its specks,
# so global sizes need the least proof. A subtype's rule is fitted on few cases, and is one of several tries.
GLOBAL_LEVELS, SUBTYPE_LEVEL = (0.025, 0.01), 0.01


@dataclass(frozen=True)
class Selection:
    """Cases are given by their places in `names`, `patients` and the forecast's tables."""

    forecast: Forecast
    method: Method
    names: NDArray[np.str_]
    patients: NDArray[np.str_]

    def folds(self, cases: Integers) -> Iterator[tuple[Integers, Integers]]:
        """The cases to fit on, and those to hold out. One patient gives no folds."""
        folds = patient_folds(dict(zip(self.names[cases], self.patients[cases], strict=True)))
        for fold in folds if len(folds) > 1 else []:
            unseen = np.isin(self.names[cases], fold)
            yield cases[~unseen], cases[unseen]

    def choose(self, cases: Integers, members: Mapping[int, Integers]) -> tuple[Limits, dict[int, Limits]]:
        """The global rule, and the subtypes' own. `members` gives each subtype's share of `cases`."""
        if not self.method.needs_support:
            rules = {subtype: self._search(group)[-1] for subtype, group in members.items() if len(group)}
            return self._search(cases)[-1], rules

        nothing, held_out = self.method.doing_nothing(self.forecast.task), np.zeros(len(self.names))
        held_out[cases] = self.forecast.means([nothing], cases)[0]
        rule, held_out = self._supported(cases, held_out, GLOBAL_LEVELS)
        rule, own = rule or nothing, {}
        for subtype, group in members.items():
            if len(set(self.patients[group])) >= FOLD_COUNT:
                found, _ = self._supported(group, held_out, [SUBTYPE_LEVEL / len(members)] * 2)
                if found and found != rule:
                    own[subtype] = found
        return rule, own

    def _search(self, cases: Integers) -> tuple[Limits, Limits]:
        return search(self.forecast, cases, self.method)

    def _supported(
        self, cases: Integers, to_beat: Floats, levels: Sequence[float]
    ) -> tuple[Limits | None, Floats]:
        """The rule, if any stage of the search beats the scores before it, and the scores then held out."""
        if not (folds := list(self.folds(cases))):
            return None, to_beat
        held_out = np.array([to_beat, to_beat])
        for seen, unseen in folds:
            held_out[:, unseen] = self.forecast.means(self._search(seen), unseen)
        chosen = None
        for stage, (scores, level) in enumerate(zip(held_out, levels, strict=True)):
            if self._is_gain((scores - to_beat)[cases], self.patients[cases].tolist(), level):
                chosen, to_beat = stage, scores
        return None if chosen is None else self._search(cases)[chosen], to_beat

    @staticmethod
    def _is_gain(differences: Floats, patients: list[str], level: float) -> bool:
        """A one-sided paired t-test."""
        margin = stdtrit(len(set(patients)) - 1, 1 - level) * standard_error(differences, patients)
        return bool(differences.mean() > margin + NO_GAIN)
