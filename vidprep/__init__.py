"""Turn video datasets into WebDataset shards with reproducible splits, and stream them.

`__init__.pyi` lists the exported names. Each is imported on first use, which keeps `vidprep --help` quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
