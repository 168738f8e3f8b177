"""The method, as a plain library. Its exports are in docs/api.md, and each is imported when it is first used."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
