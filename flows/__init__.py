"""What happens, and in which order. `flows.run` is the way in from Python: see docs/api.md."""

import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import lazy_loader

# Many projects have a tasks.py, which would hide our package from a script beside it, or under PYTHONPATH=.
_ROOT = Path(__file__).parent.parent
if getattr(sys.modules.get("tasks"), "__path__", None) != [str(_ROOT / "tasks")]:
    _spec = PathFinder.find_spec("tasks", [str(_ROOT)])
    assert _spec and _spec.loader
    sys.modules["tasks"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["tasks"])

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
