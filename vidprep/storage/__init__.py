"""Bytes at a path or a URL: checked range reads, retries, the cache, atomic replacement and locks."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
