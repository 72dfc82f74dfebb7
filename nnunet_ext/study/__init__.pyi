from .demonstration import Demo, demo
from .driver import study
from .slurm import Slurm
from .status import StepStatus, Study, study_status

__all__ = ["Demo", "Slurm", "StepStatus", "Study", "demo", "study", "study_status"]
