"""Converting a 3D Slicer segmentation to a mask, by the names of its segments."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnunet_ext.errors import InputError, listing
from nnunet_ext.itk_formats import Segment
from nnunet_ext.names import region_name
from nnunet_ext.tasks import Task
from nnunet_ext.volumes import Volume, read_frames


def read_segmentation(path: Path, segments: Sequence[Segment], task: Task) -> Volume:
    """Return a uint8 mask in the numbers of `task`. Each segment must name one of its tissues or regions.

    Slicer numbers segments in the order of their creation, so their values have no meaning.
    """
    regions = {region_name(name): frozenset(tissues) for name, tissues in task.all_regions.items()}
    layers = read_frames(path, max(segment.layer for segment in segments) + 1)
    # Only voxels within a segment are examined, which are about 1% of a scan.
    indices = np.nonzero(np.any([layer.data != 0 for layer in layers], axis=0))
    values = [layer.data[indices] for layer in layers]
    membership = np.array([values[segment.layer] == segment.value for segment in segments])
    drawn = [segment.name for segment, inside in zip(segments, membership, strict=True) if inside.any()]
    if unknown := [name for name in drawn if region_name(name) not in regions]:
        cause = f"has segments that {task.name} lacks: {listing(unknown)}"
        remedy = f"In 3D Slicer, name each after one of {listing(task.all_regions)}, or remove it"
        raise InputError.at(path, cause, remedy)

    named = {segment.name: regions.get(region_name(segment.name), frozenset()) for segment in segments}
    combinations, inverse, counts = np.unique(membership, axis=1, return_inverse=True, return_counts=True)
    numbers = np.zeros(len(counts), np.uint8)
    for index, combination in enumerate(combinations.T):
        names = [segment.name for segment, inside in zip(segments, combination, strict=True) if inside]
        tissues = frozenset.intersection(*(named[name] for name in names)) if names else frozenset()
        # A voxel of the whole tumour that is outside the tumour core is not one of the core's tissues.
        tissues = tissues.difference(*(other for other in named.values() if other < tissues))
        if len(tissues) != 1:
            location = " and ".join(names) or "no listed segment"
            cause = f"has {counts[index]:,} voxels in {location}, which is not one tissue of {task.name}"
            raise InputError.at(path, cause, f"Draw {listing(task.labels)} as segments that do not overlap")
        numbers[index] = task.labels[min(tissues)]
    mask = np.zeros(layers[0].grid.shape, np.uint8, order="F")
    mask[indices] = numbers[inverse.ravel()]
    return Volume(mask, layers[0].grid)
