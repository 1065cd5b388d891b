"""The stored format of a built dataset: its description, index, shards and frame codecs."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
