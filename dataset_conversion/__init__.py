"""Downloaded cohorts into nnU-Net's raw format, and its cases into folds."""

from nnunet_ext.dataset_conversion.conversion import Conversion, convert
from nnunet_ext.dataset_conversion.inspection import Inspection, check
from nnunet_ext.dataset_conversion.splitting import Split, split

__all__ = ["Conversion", "Inspection", "Split", "check", "convert", "split"]
