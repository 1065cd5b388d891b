"""What each dataset is: recipes, groups, splits and manifests. This package handles no pixels and imports no torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
