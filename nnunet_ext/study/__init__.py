"""The whole chain, from scans to scores."""

import lazy_loader

# The names in `__init__.pyi` load on first use: neither the status nor a new worker needs NumPy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
