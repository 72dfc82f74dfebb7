"""Tumour subtypes: clusters of scaled radiomic features, stored as plain numbers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Self, get_args

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from nnunet_ext.errors import InputError, UsageError, listing
from nnunet_ext.postprocessing.arrays import Floats
from nnunet_ext.postprocessing.clustering import cluster, nearest
from nnunet_ext.storage import Record

Preset = Literal["default", "paper"]
Pair = Annotated[tuple[float, ...], Field(min_length=2, max_length=2)]

# The default preset takes a group for outliers if it has fewer cases than this, or a smaller share of all.
FEWEST_MEMBERS, SMALLEST_SHARE = 3, 0.02
FEWEST_CASES = 2 * FEWEST_MEMBERS
# In standard deviations. Under the default preset, no feature of a case counts for more.
_FARTHEST = 3.0


def require_preset(preset: str) -> None:
    if preset not in (known := get_args(Preset)):
        raise UsageError.at("--preset", f"{preset} is not a preset", f"Choose one of {listing(known)}")


class Feature(Record):
    """One feature's part in the subtypes."""

    unit: PositiveFloat
    """The default preset takes asinh(value / unit), which tames a heavy tail and still allows zero."""
    mean: float
    spread: PositiveFloat
    axes: Pair
    """Its weight in the first two principal components."""
    centres: tuple[float, ...]
    """Where each subtype's centre lies, in spreads from the mean."""


@dataclass(frozen=True, eq=False)
class _Scaling:
    preset: Preset
    unit: Floats
    mean: Floats
    spread: Floats

    @classmethod
    def fit(cls, values: Floats, preset: Preset) -> Self:
        """A feature that does not vary gets a spread of 0."""
        unit = np.ones(values.shape[1])
        if preset == "default":
            small, large = (np.percentile(np.abs(values), rank, axis=0) for rank in (10, 75))
            # A logarithm suits a positive feature, but would split a signed one at zero.
            typical = np.where((values > 0).mean(axis=0) >= 0.9, small, large)
            unit = np.where(typical > 0, typical, 1)
        tamed = _tamed(values, unit, preset)
        if preset == "default":
            lowest = np.percentile(tamed, 5, axis=0, method="higher")
            tamed = tamed.clip(lowest, np.percentile(tamed, 95, axis=0, method="lower"))
        mean, spread = tamed.mean(axis=0), tamed.std(axis=0)
        return cls(preset, unit, mean, np.where(spread > 1e-9 * np.abs(mean), spread, 0))

    @cached_property
    def step(self) -> Floats:
        """How long one spread of each feature is, in the space where cases are clustered."""
        return self.spread if self.preset == "paper" else (self.spread > 0).astype(np.float64)

    def points(self, values: Floats) -> Floats:
        offsets = _tamed(values, self.unit, self.preset) - self.mean
        if self.preset == "paper":
            return offsets
        return (offsets / np.where(self.spread > 0, self.spread, np.inf)).clip(-_FARTHEST, _FARTHEST)


def _tamed(values: Floats, unit: Floats, preset: Preset) -> Floats:
    if preset == "paper":
        return np.asarray(values / np.linalg.norm(values, axis=-1, keepdims=True).clip(1e-300))
    return np.arcsinh(values / unit)


@dataclass(frozen=True, eq=False)
class _Space:
    scaling: _Scaling
    axes: Floats
    centres: Floats


class Subtypes(Record):
    """Fitted subtypes, numbered from 0 with the commonest first.

    The centres are stored by feature, not by component. The nearest one is the same either way.
    """

    preset: Preset
    components: int
    """How many principal components were clustered."""
    explained: Pair
    """The shares of the variance along the first two."""
    silhouettes: dict[int, float]
    """By the number of subtypes, for each that was tried."""
    features: Annotated[dict[str, Feature], Field(min_length=1)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.count or any(len(feature.centres) != self.count for feature in self.features.values()):
            raise ValueError("every feature needs one centre for each subtype")
        return self

    @property
    def count(self) -> int:
        return len(next(iter(self.features.values())).centres)

    def assign(self, features: Mapping[str, float]) -> int:
        return int(nearest(self._point(features), self._space.centres))

    def project(self, features: Mapping[str, float]) -> tuple[float, float]:
        """A case's place along the first two principal components."""
        first, second = self._point(features) @ self._space.axes
        return float(first), float(second)

    def marks(self, most: int = 3) -> list[dict[str, float]]:
        """For each subtype, the features farthest from the cohort's mean, in standard deviations."""

        def of(subtype: int) -> dict[str, float]:
            offsets = {name: feature.centres[subtype] for name, feature in self.features.items()}
            return dict(sorted(offsets.items(), key=lambda item: -abs(item[1]))[:most])

        return [of(subtype) for subtype in range(self.count)]

    @cached_property
    def _space(self) -> _Space:
        unit, mean, spread, axes, centres = (
            np.array([getattr(feature, field) for feature in self.features.values()])
            for field in ("unit", "mean", "spread", "axes", "centres")
        )
        scaling = _Scaling(self.preset, unit, mean, spread)
        return _Space(scaling, axes, centres.T * scaling.step)

    def _point(self, features: Mapping[str, float]) -> Floats:
        if missing := self.features.keys() - features.keys():
            cause = f"were fitted on features that this case lacks: {listing(sorted(missing), 3)}"
            raise InputError.at("the subtypes", cause, "Fit them again, on the same sequences")
        return self._space.scaling.points(np.array([features[name] for name in self.features]))


def fit_subtypes(features: Mapping[str, Mapping[str, float]], preset: Preset = "default") -> Subtypes | None:
    """Group cases by their features. None if they are too few or too alike to make two groups.

    The result is the same in every run, whatever the order of the cases.
    """
    require_preset(preset)
    if len(features) < FEWEST_CASES:
        return None
    names = list(features[min(features)])
    values = np.array([[features[case][name] for name in names] for case in sorted(features)], np.float64)
    scaling = _Scaling.fit(values, preset)
    if not scaling.spread.any():
        return None
    fewest = 1 if preset == "paper" else max(FEWEST_MEMBERS, round(SMALLEST_SHARE * len(values)))
    if (found := cluster(scaling.points(values), fewest)) is None:
        return None

    centres = found.centres / np.where(scaling.step > 0, scaling.step, np.inf)
    # A single feature has no second component.
    axes = np.pad(found.axes, ((0, 1), (0, 0)))[:2]
    return Subtypes(
        preset=preset,
        components=found.components,
        explained=_rounded(np.append(found.variance_shares, 0)[:2]),
        silhouettes=found.silhouettes,
        features={
            name: Feature(
                unit=scaling.unit[index],
                mean=scaling.mean[index],
                spread=scaling.spread[index] or 1,
                axes=_rounded(axes[:, index]),
                centres=_rounded(centres[:, index]),
            )
            for index, name in enumerate(names)
            if scaling.spread[index] or preset == "paper"  # the paper's norm is over every feature
        },
    )


def _rounded(numbers: Iterable[float]) -> tuple[float, ...]:
    """Six digits halve the size of a stored file."""
    return tuple(float(f"{number:.6g}") for number in numbers)
