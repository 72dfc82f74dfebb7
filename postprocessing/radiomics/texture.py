"""The 75 texture features, from a lesion's counts. Those with a direction are averaged over directions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.postprocessing.arrays import Floats
from nnunet_ext.postprocessing.radiomics.counting import Counts, SizeCounts, TextureCounts

# pyradiomics adds this inside logarithms and to divisors, which shows in the sixth digit for rare levels.
_TINY = np.spacing(1.0)


def texture_features(counts: TextureCounts, levels: Counts) -> dict[str, dict[str, Any]]:
    """By class and by name. `levels` are the grey levels that occur, from 1."""
    voxels = counts.dependence.counts[0].sum(axis=1)
    dependence = _sized(counts.dependence, levels, "Dependence", "Small", "Large", "Dependence", "")
    # These two would only repeat the first-order uniformity, and the number 1.
    del dependence["GrayLevelNonUniformityNormalized"], dependence["DependencePercentage"]
    return {
        "glcm": _co_occurrence(counts.pairs, levels),
        "gldm": dependence,
        "glrlm": _sized(counts.runs, levels, "Run", "Short", "Long", "RunLength", "Run"),
        "glszm": _sized(counts.zones, levels, "Zone", "Small", "Large", "SizeZone", "Zone"),
        "ngtdm": _grey_tone_differences(voxels, counts.contrasts, levels),
    }


def entropy(shares: Floats) -> NDArray[Any]:
    """In bits, along the last axis."""
    return np.asarray(-(shares * np.log2(shares + _TINY)).sum(axis=-1))


def _variance(shares: Floats, values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray((shares * (values - (shares @ values)[:, None]) ** 2).sum(axis=1))


def _averaged(by_direction: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(by_direction, np.mean(list(by_direction.values()), axis=1), strict=True))


def _sized(
    found: SizeCounts, levels: Counts, thing: str, small: str, large: str, size: str, of_level: str
) -> dict[str, Any]:
    """Runs, zones and neighbourhoods share 16 formulas. The words make pyradiomics' names for each."""
    total = found.counts.sum(axis=(1, 2))
    joint = found.counts / total[:, None, None]
    by_level, by_size = joint.sum(axis=2), joint.sum(axis=1)
    features = {
        "GrayLevelNonUniformity": (by_level**2).sum(axis=1) * total,
        "GrayLevelNonUniformityNormalized": (by_level**2).sum(axis=1),
        "GrayLevelVariance": _variance(by_level, levels),
        f"{size}NonUniformity": (by_size**2).sum(axis=1) * total,
        f"{size}NonUniformityNormalized": (by_size**2).sum(axis=1),
        f"{thing}Entropy": entropy(joint.reshape(len(joint), -1)),
        f"{thing}Percentage": 1 / (by_size @ found.sizes),
        f"{thing}Variance": _variance(by_size, found.sizes),
    }
    extent = "Area" if thing == "Zone" else thing
    level_weights = {"Low": levels**-2.0, "High": levels**2.0}
    for tone, weights in level_weights.items():
        features[f"{tone}GrayLevel{of_level}Emphasis"] = by_level @ weights
    for word, size_weights in {small: found.sizes**-2.0, large: found.sizes**2.0}.items():
        features[f"{word}{extent}Emphasis"] = by_size @ size_weights
        for tone, weights in level_weights.items():
            features[f"{word}{extent}{tone}GrayLevelEmphasis"] = joint @ size_weights @ weights
    return _averaged(features)


def _co_occurrence(pairs: Counts, levels: Counts) -> dict[str, Any]:
    both_ways = pairs + pairs.swapaxes(1, 2)
    joint = both_ways / both_ways.sum(axis=(1, 2), keepdims=True)
    single = joint.sum(axis=2)
    independent = single[:, :, None] * single[:, None, :]
    flat, flat_independent = joint.reshape(len(joint), -1), independent.reshape(len(joint), -1)

    def distribution(values: Counts) -> tuple[Floats, Floats]:
        """The distinct values of a function of two levels, and their shares in each direction."""
        distinct = np.flatnonzero(np.bincount(values))
        return distinct.astype(np.float64), np.array([np.bincount(values, row)[distinct] for row in flat])

    sums, by_sum = distribution(np.add.outer(levels, levels).ravel())
    gaps, by_gap = distribution(np.abs(np.subtract.outer(levels, levels)).ravel())
    mean, variance = single @ levels, _variance(single, levels)
    offsets, excess = levels - mean[:, None], sums - 2 * mean[:, None]
    covariance = np.einsum("di,di->d", (joint @ offsets[..., None])[..., 0], offsets)
    # With one level in a direction, rounding must not pass for a variance or an entropy.
    varies = np.count_nonzero(single, axis=1) > 1

    joint_entropy, surprise = entropy(flat), -np.log2(flat_independent + _TINY)
    cross_entropy = (flat * surprise).sum(axis=1)
    information = ((flat_independent * surprise).sum(axis=1) - joint_entropy).clip(0)
    # The maximal correlation is the second singular value, and the matrix is symmetric.
    singular = np.sort(np.abs(np.linalg.eigvalsh(joint / np.sqrt(independent + _TINY))))
    return _averaged(
        {
            "Autocorrelation": joint @ levels @ levels,
            "ClusterProminence": (by_sum * excess**2 * excess**2).sum(axis=1),
            "ClusterShade": (by_sum * excess**2 * excess).sum(axis=1),
            "ClusterTendency": (by_sum * excess**2).sum(axis=1),
            "Contrast": by_gap @ gaps**2,
            "Correlation": np.where(varies, covariance / (variance + _TINY), 1),
            "DifferenceAverage": by_gap @ gaps,
            "DifferenceEntropy": entropy(by_gap),
            "DifferenceVariance": _variance(by_gap, gaps),
            "Id": by_gap @ (1 / (1 + gaps)),
            "Idm": by_gap @ (1 / (1 + gaps**2)),
            "Idmn": by_gap @ (1 / (1 + (gaps / levels[-1]) ** 2)),
            "Idn": by_gap @ (1 / (1 + gaps / levels[-1])),
            "Imc1": (joint_entropy - cross_entropy) / np.where(varies, entropy(single), np.inf),
            "Imc2": np.sqrt(-np.expm1(-2 * information)),
            "InverseVariance": by_gap[:, 1:] @ gaps[1:] ** -2,
            "JointAverage": mean,
            "JointEnergy": (flat**2).sum(axis=1),
            "JointEntropy": joint_entropy,
            "MCC": singular[:, -2] if len(levels) > 1 else np.ones(len(joint)),
            "MaximumProbability": flat.max(axis=1),
            "SumAverage": 2 * mean,
            "SumEntropy": entropy(by_sum),
            "SumSquares": variance,
        }
    )


def _grey_tone_differences(voxels: Counts, contrasts: Floats, levels: Counts) -> dict[str, Any]:
    total, count = voxels.sum(), len(levels)
    shares = voxels / total
    weighted, gaps = shares * contrasts, np.abs(np.subtract.outer(levels, levels))
    both = np.add.outer(shares, shares)
    imbalance = np.abs(np.subtract.outer(levels * shares, levels * shares)).sum()
    return {
        "Busyness": weighted.sum() / imbalance if imbalance else 0,
        "Coarseness": 1 / weighted.sum() if weighted.any() else 1e6,
        "Complexity": (gaps * np.add.outer(weighted, weighted) / both).sum() / total,
        "Contrast": shares @ gaps**2 @ shares * contrasts.sum() / total / max(count * (count - 1), 1),
        "Strength": (both * gaps**2).sum() / contrasts.sum() if contrasts.any() else 0,
    }
