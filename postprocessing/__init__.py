"""Rules that clean predicted masks, by the tumour's subtype, and the search for them."""

from nnunet_ext.postprocessing.application import Postprocessing, postprocess
from nnunet_ext.postprocessing.cleaning import Changes, Cleaned, apply_rules
from nnunet_ext.postprocessing.fitting import fit_rules, report_beside
from nnunet_ext.postprocessing.report import write_fit_report
from nnunet_ext.postprocessing.results import RuleFit
from nnunet_ext.postprocessing.rules import Redefinition, Rule, Rules

__all__ = [
    "Changes",
    "Cleaned",
    "Postprocessing",
    "Redefinition",
    "Rule",
    "RuleFit",
    "Rules",
    "apply_rules",
    "fit_rules",
    "postprocess",
    "report_beside",
    "write_fit_report",
]
