"""Cases: their discovery in directories and tables, their IDs and their patients."""

from nnunet_ext.cases.case import Case, CaseFile

__all__ = ["Case", "CaseFile"]
