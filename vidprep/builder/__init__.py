"""Build a dataset and add protocols to it. `build.py` has the steps of a build."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
