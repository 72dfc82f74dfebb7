from .cohort import evaluate
from .comparison import Comparison, PairedTest, compare
from .results import Evaluation
from .scores import CaseScores, Lesion, RegionScores, lesion_dice, score_case

__all__ = [
    "CaseScores",
    "Comparison",
    "Evaluation",
    "Lesion",
    "PairedTest",
    "RegionScores",
    "compare",
    "evaluate",
    "lesion_dice",
    "score_case",
]
