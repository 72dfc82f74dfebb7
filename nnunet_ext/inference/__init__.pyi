from .cohort import predict
from .ensembling import ensemble
from .fitting import Fit, fit
from .pipeline import export_pipeline
from .prediction import Prediction
from .predictor import Predictor
from .results import Predictions

__all__ = ["Fit", "Prediction", "Predictions", "Predictor", "ensemble", "export_pipeline", "fit", "predict"]
