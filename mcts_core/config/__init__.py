"""The one validated config tree. The whole of it imports every method, so a method imports only its own section."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
