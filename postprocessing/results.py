"""What a fit of rules returns."""

from dataclasses import dataclass

from nnunet_ext.errors import Problem
from nnunet_ext.postprocessing.radiomics.features import Features
from nnunet_ext.postprocessing.rules import Evidence, Rules
from nnunet_ext.postprocessing.subtypes import Preset, Subtypes

UNPROCESSED, GLOBAL, PER_SUBTYPE = "unprocessed", "global rules", "per-subtype rules"

# Lesion-wise Dice by step, then by case, then by ranked region.
Ablation = dict[str, dict[str, dict[str, float]]]


@dataclass(frozen=True)
class RuleFit:
    rules: Rules
    evidence: Evidence
    problems: list[Problem]
    ablation: Ablation
    """Each case is scored under subtypes and rules that were fitted without its patient."""
    preset: Preset
    patients: dict[str, str]
    """By case."""
    subtypes: Subtypes | None
    """The rules hold them too, unless no subtype has a rule of its own."""
    features: dict[str, Features]
    no_subtype: dict[str, str]
    """Why each other case has no features, if images were given."""
