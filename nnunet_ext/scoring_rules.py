"""The parameters of a task's lesion-wise scores. docs/scoring.md explains the algorithm that they feed."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from nnunet_ext.storage import Record

Steps = Annotated[int, Field(ge=0, le=20)]


class ScoringRules(Record):
    """The defaults are those of the 2023 glioma challenge."""

    dilation: Steps = 3
    """Pieces that meet after this many steps are one lesion."""
    dilation_of: dict[str, Steps] = {}
    min_lesion: NonNegativeFloat = 50.0
    """Reference lesions of up to this many mm3 are not scored."""
    min_lesion_of: dict[str, NonNegativeFloat] = {}
    penalty: PositiveFloat | Literal["diagonal"] = 374.0
    """The HD95 of a miss or a false alarm."""
    predictions: Literal["as they are", "grouped, sized in voxels", "grouped, sized in mm3"] = "as they are"
    """Since 2024 predicted pieces are grouped too, and groups of up to `min_lesion` are deleted."""
    fusions: dict[str, tuple[str, ...]] = {}
    """Lesions of a region become one if they touch the same lesion of each of these, in turn."""
    charges_false_positives: bool = True
    borrowed_from: str | None = None
    """Set for a task that had no lesion-wise scores of its own."""

    @property
    def named_regions(self) -> set[str]:
        touched = [region for regions in self.fusions.values() for region in regions]
        return {*self.dilation_of, *self.min_lesion_of, *self.fusions, *touched}

    def steps(self, region: str) -> int:
        return self.dilation_of.get(region, self.dilation)

    def size_limit(self, region: str) -> float:
        return self.min_lesion_of.get(region, self.min_lesion)

    def penalty_on(self, shape: Sequence[int]) -> float:
        return math.hypot(*shape) if self.penalty == "diagonal" else float(self.penalty)
