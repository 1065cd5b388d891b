"""A model's scores for each clip, the metrics that are computed from them, and their files. It imports no torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
