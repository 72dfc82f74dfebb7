"""The multi-encoder paper's estimate of where a cohort's heads lie. nnU-Net crops by its own rule."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from nibabel import orientations
from skimage.filters import threshold_otsu

from nnunet_ext.morphology import bounding_box, dilated, grown
from nnunet_ext.volumes import Volume

SEQUENCE = "t2w"
MARGIN = 4


class Extent(NamedTuple):
    """In voxels, on axes that run left, posterior and superior, as those of BraTS do."""

    x_min: int
    x_max: int
    y_min: int
    y_max: int
    last_labelled_slice: int | None

    @classmethod
    def of(cls, t2: Volume, mask: Volume | None) -> Self | None:
        """The box of Otsu's foreground, eroded by 1 and dilated by 4. Filling its holes would not move it."""
        to_lps = orientations.ornt_transform(
            orientations.io_orientation(t2.grid.affine), orientations.axcodes2ornt("LPS")
        )
        in_lps = partial(orientations.apply_orientation, ornt=to_lps)
        image = in_lps(t2.data)
        threshold = threshold_otsu(image[::2, ::2, ::2].astype(np.float32).ravel("K"))
        head = (t2.data > threshold).T  # the order in which NIfTI's voxels lie in memory
        rough = grown(bounding_box(head), 1, head.shape)
        head[rough] = ~dilated(~head[rough], 1)
        if not head.any():
            return None
        x, y, _ = grown(bounding_box(in_lps(head.T)), MARGIN, image.shape)
        top = bounding_box(in_lps(mask.data))[2].stop if mask else 0
        return cls(x.start, x.stop - 1, y.start, y.stop - 1, top - 1 if top else None)

    @classmethod
    def of_cohort(cls, extents: Sequence[Self]) -> Self | None:
        """The mean box, and the highest slice with a label."""
        if not extents:
            return None
        tops = [extent.last_labelled_slice for extent in extents if extent.last_labelled_slice is not None]
        means = np.mean([extent[:4] for extent in extents], axis=0).round().astype(int).tolist()
        return cls._make([*means, max(tops, default=None)])
