"""Everything outside the process: engines, the trainer, stores and runs. Its exports are in docs/api.md."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
