"""Plain data as JSON and back, so that it can pass between two processes that do not trust each other."""

import builtins
import importlib
import sys
from collections.abc import Callable
from typing import Any

SCALARS = (type(None), bool, float, str)
ARRAY = "numpy.ndarray"
# By type: its parts, which are plain data themselves, and how to make one from them. Subclasses come first.
FORMS: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    "collections.Counter": (lambda v: list(dict.items(v)), lambda kind, parts: kind(dict(parts))),
    "collections.OrderedDict": (lambda v: list(v.items()), lambda kind, parts: kind(parts)),
    "collections.deque": (list, lambda kind, parts: kind(parts)),
    "fractions.Fraction": (lambda v: [v.numerator, v.denominator], lambda kind, parts: kind(*parts)),
    "decimal.Decimal": (lambda v: [str(v)], lambda kind, parts: kind(*parts)),
    **{
        f"datetime.{name}": (lambda v: [v.isoformat()], lambda kind, parts: kind.fromisoformat(*parts))
        for name in ("datetime", "date", "time")
    },
    "datetime.timedelta": (lambda v: [v.days, v.seconds, v.microseconds], lambda kind, parts: kind(*parts)),
    ARRAY: (lambda v: [v.ravel().tolist(), v.dtype.str, v.shape], lambda kind, parts: _array(*parts).view(kind)),
    "builtins.dict": (lambda v: list(dict.items(v)), lambda kind, parts: kind(parts)),
    **{f"builtins.{name}": (list, lambda kind, parts: kind(parts)) for name in ("list", "tuple", "set", "frozenset")},
    **{
        f"builtins.{name}": (lambda v: [v.hex()], lambda kind, parts: kind.fromhex(*parts))
        for name in ("bytes", "bytearray")
    },
    "builtins.int": (lambda v: [hex(int.__index__(v))], lambda kind, parts: kind(parts[0], 16)),
    "builtins.float": (lambda v: [float.__float__(v)], lambda kind, parts: kind(*parts)),
    "builtins.str": (lambda v: ["".join(str.__iter__(v))], lambda kind, parts: kind(*parts)),
    "builtins.complex": (lambda v: [v.real, v.imag], lambda kind, parts: kind(*parts)),
    "builtins.range": (lambda v: [v.start, v.stop, v.step], lambda kind, parts: kind(*parts)),
    "builtins.slice": (lambda v: [v.start, v.stop, v.step], lambda kind, parts: kind(*parts)),
}


def _array(items: list[Any], dtype: str, shape: tuple[int, ...]) -> Any:
    return importlib.import_module("numpy").fromiter(items, dtype, len(items)).reshape(shape)


def unwrapped(value: Any) -> Any:
    """One of NumPy's numbers, as Python's."""
    numpy = sys.modules.get("numpy")
    return value.item() if numpy and isinstance(value, numpy.generic) else value


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def form_of(value: Any) -> str | None:
    """The plain type that a value has, or derives from."""
    return next((name for name in map(name_of, type(value).__mro__) if name in FORMS), None)


def is_shared(kind: object) -> bool:
    """Whether it is a class that both processes have, and that can do no harm: a plain type or a built-in error."""
    if not isinstance(kind, type):
        return False
    is_built_in = getattr(builtins, kind.__name__, None) is kind
    return name_of(kind) in FORMS or (is_built_in and issubclass(kind, BaseException | bool))


def shared_class(name: str) -> Any:
    module, _, attribute = name.partition(".")
    found = getattr(importlib.import_module(module), attribute) if name in FORMS else getattr(builtins, attribute)
    if not is_shared(found):
        raise TypeError(f"{name} cannot be passed")
    return found
