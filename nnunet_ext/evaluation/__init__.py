"""Scores of predicted masks against references, as the BraTS leaderboards computed them."""

import lazy_loader

# The names in `__init__.pyi` load on first use: pictures need no SciPy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
