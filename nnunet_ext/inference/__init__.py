"""Prediction with trained models, alone or as an ensemble, and fitting them into a pipeline."""

import lazy_loader

# The names in `__init__.pyi` load on first use: `ensemble` needs no nnU-Net, and a trainer no rules.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
