"""k-means on principal components, with the number of groups that has the best silhouette."""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from nnunet_ext.postprocessing.arrays import Floats

KEPT_VARIANCE = 0.99
MOST_GROUPS = 10
# Silhouettes cost the square of the number of points, and a sample of this size settles them.
_SILHOUETTE_POINTS = 1000


@dataclass(frozen=True, eq=False)
class Clustering:
    centres: Floats
    """In the space of the points, with the largest group first."""
    silhouettes: dict[int, float]
    """By the number of groups."""
    components: int
    """How many principal components were clustered."""
    axes: Floats
    variance_shares: Floats
    """Both cover every component."""


def cluster(points: Floats, fewest: int) -> Clustering | None:
    """None if there are no two groups of `fewest` points."""
    from sklearn.decomposition import PCA  # takes a second

    # The sums are small, and on a busy machine threads wait for each other 50 times as long as they work.
    with threadpool_limits(1):
        pca = PCA(svd_solver="full").fit(points)
        shares = pca.explained_variance_ratio_
        kept = pca.components_[: np.searchsorted(shares.cumsum(), KEPT_VARIANCE) + 1]
        centres, silhouettes = _by_count((points - pca.mean_) @ kept.T, fewest)
    if not centres:
        return None
    best = centres[max(silhouettes, key=silhouettes.__getitem__)]
    return Clustering(best @ kept + pca.mean_, silhouettes, len(kept), pca.components_, shares)


def nearest(points: Floats, centres: Floats) -> NDArray[np.intp]:
    return np.asarray(((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=-1))


def _by_count(points: Floats, fewest: int) -> tuple[dict[int, Floats], dict[int, float]]:
    """The centres and the silhouette, by the number of groups."""
    from sklearn.metrics import pairwise_distances, silhouette_score

    sample = np.random.default_rng(0).permutation(len(points))[:_SILHOUETTE_POINTS]
    distances = pairwise_distances(points[sample])
    clusterings, silhouettes = {}, {}
    # Silhouettes flatter tiny groups, so groups must average five cases: one for each fold.
    for count in range(2, min(max(len(points) // 5, 2), MOST_GROUPS) + 1):
        if (centres := _centres(points, count, fewest)) is not None:
            groups = nearest(points[sample], centres)
            if groups.min() < groups.max():
                clusterings[count] = centres
                silhouettes[count] = round(silhouette_score(distances, groups, metric="precomputed"), 6)
    return clusterings, silhouettes


def _centres(points: Floats, count: int, fewest: int) -> Floats | None:
    """k-means, largest group first. The points of too small a group are set aside, and it runs again."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    for _ in range(4):
        if len(points) < count * fewest:
            break
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # repeated cases, which leave a group empty
            means = KMeans(count, n_init=5, random_state=0).fit(points)
        sizes = np.bincount(means.labels_, minlength=count)
        if sizes.min() >= fewest:
            return np.asarray(means.cluster_centers_[np.argsort(-sizes, kind="stable")])
        points = points[sizes[means.labels_] >= fewest]
    return None
