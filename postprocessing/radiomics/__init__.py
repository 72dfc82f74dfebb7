"""Radiomic features of a case's largest lesion, under pyradiomics' names and with its values."""

from nnunet_ext.postprocessing.radiomics.cohort import Radiomics, radiomics
from nnunet_ext.postprocessing.radiomics.features import lesion_features
from nnunet_ext.postprocessing.radiomics.lesions import NoLesion

__all__ = ["NoLesion", "Radiomics", "lesion_features", "radiomics"]
