"""Calls between the tests' process and the solution's. Plain data is copied; other objects get stand-ins."""

import copy
import io
import json
import math
import operator
import os
import sys
import types
from collections.abc import Callable
from typing import IO, Any

from mcts_core.grading.code.harness.values import (
    ARRAY,
    FORMS,
    SCALARS,
    form_of,
    is_shared,
    name_of,
    shared_class,
    unwrapped,
)

MAX_PRINTED_CHARS = 1 << 22  # in one call
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "matmul")
_ORDERINGS = ("lt", "le", "gt", "ge")
_OTHERS = "neg pos abs invert getitem setitem delitem contains index"
_REVEALING = (types.FrameType, types.CodeType, types.ModuleType, types.TracebackType)


def _call(function: Any, names: list[str], *values: Any) -> Any:
    """The last values are those of the keywords. Each is an argument of its own, so that changes to it go back."""
    split = len(values) - len(names)
    return function(*values[:split], **dict(zip(names, values[split:], strict=True)))


def _finish(coroutine: Any) -> Any:
    import asyncio

    return asyncio.run(coroutine)


def _equal(mine: Any, other: Any) -> Any:
    """A stand-in is not asked in its turn, or the question would pass back and forth for ever."""
    found = mine.__eq__(other) if isinstance(other, StandIn) else mine == other
    return found is not NotImplemented and found


class _Printed(io.StringIO):
    def write(self, text: str) -> int:
        if self.tell() > MAX_PRINTED_CHARS:
            raise SystemExit
        return super().write(text)


OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, f"__{name}__") for name in (*_ARITHMETIC, *_ORDERINGS, *_OTHERS.split())},
    **{f.__name__: f for f in (getattr, setattr, len, iter, next, bool, str, repr, hash, int, float, round, reversed)},
    "isinstance": isinstance,
    "eq": _equal,
    "floor": math.floor,
    "ceil": math.ceil,
    "fspath": os.fspath,
    "call": _call,
    "finish": _finish,
    "enter": lambda thing: thing.__enter__(),
    "exit": lambda thing, kind, error: thing.__exit__(kind, error, None),
    "deepcopy": copy.deepcopy,
}


class Link:
    """One end. While it waits for a reply, it serves the other end's requests, such as calls of a callback.

    The `guarded` end, that of the tests, shows nothing private, and never lets the solution make a comparison.
    """

    def __init__(self, incoming: IO[str], outgoing: IO[str], guarded: bool) -> None:
        self.incoming, self.outgoing, self.guarded = incoming, outgoing, guarded
        self.operations = dict(OPERATIONS)
        self.printed = _Printed()
        self._lent: dict[int, Any] = {}
        self._borrowed: dict[int, Any] = {}
        self._origins: dict[int, int] = {}

    def encode(self, value: Any) -> Any:
        value = unwrapped(value)
        if type(value) in SCALARS or (type(value) is int and abs(value) < 1 << 60):
            return value
        if id(value) in self._origins:
            return ["yours", self._origins[id(value)]]
        if is_shared(value):
            return ["class", name_of(value)]
        if self.guarded and isinstance(value, _REVEALING):
            raise TypeError(f"the tests do not show a {type(value).__name__}")
        if form := form_of(value):
            parts = [self.encode(part) for part in FORMS[form][0](value)]
            return ["plain", form, parts, None if name_of(type(value)) == form else self._lend(value)]
        if isinstance(value, BaseException):
            return ["error", self.encode(type(value)), self.encode(value.args), self._lend(value)]
        if isinstance(value, type) and issubclass(value, BaseException):
            base = next(base for base in value.__bases__ if issubclass(base, BaseException))
            return ["error class", self._lend(value), value.__name__, self.encode(base)]
        return ["coroutine" if isinstance(value, types.CoroutineType) else "mine", self._lend(value)]

    def _lend(self, value: Any) -> int:
        self._lent[id(value)] = value
        return id(value)

    def _borrow(self, handle: int, stand_in: Any) -> Any:
        if handle not in self._borrowed:
            self._borrowed[handle], self._origins[id(stand_in)] = stand_in, handle
        return self._borrowed[handle]

    def decode(self, data: Any) -> Any:
        match data:
            case ["yours", handle]:
                return self._lent[handle]
            case ["class", name]:
                return shared_class(name)
            case ["mine", handle]:
                return self._borrow(handle, StandIn(self))
            case ["coroutine", handle]:
                return self._awaited(self._borrow(handle, StandIn(self)))
            case ["plain", form, parts, handle]:
                # A subclass keeps its attributes, but is compared as the plain value that it holds.
                kind = shared_class(form)
                kind = kind if handle is None else type(kind.__name__, (kind,), self._forwarding(handle))
                return FORMS[form][1](kind, [self.decode(part) for part in parts])
            case ["error class", handle, name, base]:
                return self._borrow(handle, type(name, (self._error_class(base),), {}))
            case ["error", kind, arguments, handle]:
                base = self._error_class(kind)
                made: Any = base if is_shared(base) else type(base.__name__, (base,), self._forwarding(handle))
                error = made.__new__(made)
                error.args = tuple(self.decode(arguments))
                return error
            case list() | dict():
                raise TypeError("the other process sent no value")
        return data

    async def _awaited(self, coroutine: "StandIn") -> Any:
        return self.ask("finish", coroutine)

    def _error_class(self, data: Any) -> Any:
        kind = self.decode(data)
        if not issubclass(kind, BaseException):
            raise TypeError("the other process sent no error")
        return kind

    def _forwarding(self, handle: int) -> dict[str, Any]:
        original = self._borrow(handle, StandIn(self))
        return {"_original": original, "__getattr__": lambda _, name: getattr(original, name)}

    def _send(self, *message: Any) -> None:
        printed = self.printed.getvalue()
        self.printed.seek(0)
        self.printed.truncate()
        self.outgoing.write(json.dumps([printed, *message]) + "\n")
        self.outgoing.flush()

    def ask(self, operation: str, *arguments: Any) -> Any:
        self._send("ask", operation, [self.encode(argument) for argument in arguments])
        kind, result, changed = self.serve()
        for place, content in changed:  # what was changed in place there is changed here too
            mine = arguments[place]
            if type(mine) in (list, bytearray):
                mine[:] = self.decode(content)
            elif form_of(mine) == ARRAY:
                mine[...] = self.decode(content)
            elif form_of(mine) and hasattr(mine, "clear"):
                mine.clear()
                (mine.update if hasattr(mine, "update") else mine.extend)(self.decode(content))
        if kind == "raise":
            error = self.decode(result)
            raise error if isinstance(error, Exception) else TypeError("the other process sent no error")
        return arguments[result] if kind == "argument" else self.decode(result)

    def serve(self) -> list[Any]:
        """Answer requests until a reply comes."""
        while True:
            printed, kind, *rest = json.loads(self.incoming.readline())
            sys.stdout.write(printed)
            if kind != "ask":
                return [kind, *rest]
            self._answer(*rest)

    def _answer(self, operation: str, encoded: list[Any]) -> None:
        arguments = [self.decode(argument) for argument in encoded]
        copied = [place for place, data in enumerate(encoded) if isinstance(data, list) and data[0] == "plain"]
        mutable = [place for place in copied if encoded[place][1] == ARRAY or hasattr(type(arguments[place]), "clear")]
        try:
            if self.guarded and operation in ("getattr", "setattr") and arguments[1].startswith("_"):
                raise AttributeError(arguments[1])
            result = self.operations[operation](*arguments)
            same = [place for place in mutable if arguments[place] is result]
            reply = ("argument", same[0]) if same else ("return", self.encode(result))
        except Exception as error:
            reply = ("raise", self.encode(error))
        now = {place: self.encode(arguments[place]) for place in mutable}
        self._send(*reply, [(place, content) for place, content in now.items() if content != encoded[place]])


def _ask(stand_in: "StandIn", operation: str, *arguments: Any) -> Any:
    return object.__getattribute__(stand_in, "_link").ask(operation, *arguments)


def _is_solutions(stand_in: "StandIn") -> bool:
    return bool(object.__getattribute__(stand_in, "_link").guarded)


class StandIn:
    """An object in the other process.

    The solution's object would see the expected value if it were asked to compare itself, and could simply agree. So it
    equals only itself, has no order, holds only what it yields, and does no arithmetic with the tests' values.
    """

    def __init__(self, link: Link) -> None:
        object.__setattr__(self, "_link", link)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return _ask(self, "call", self, list(keywords), *arguments, *keywords.values())

    def __eq__(self, other: object) -> bool:
        return other is self or (not _is_solutions(self) and bool(_ask(self, "eq", self, other)))

    def __hash__(self) -> int:
        return int(_ask(self, "hash", self))

    def __contains__(self, item: Any) -> bool:
        if _is_solutions(self):
            return any(member == item for member in _ask(self, "iter", self))
        return bool(_ask(self, "contains", self, item))

    def __instancecheck__(self, thing: Any) -> bool:
        original = getattr(type(thing), "_original", thing)  # a copy of a subclass, such as a named tuple, has one
        return isinstance(original, StandIn) and bool(_ask(self, "isinstance", original, self))

    def __exit__(self, kind: Any, error: Any, _: Any) -> Any:
        return _ask(self, "exit", self, kind, error)

    def __deepcopy__(self, _: Any) -> Any:
        return _ask(self, "deepcopy", self)


def _forwarded(operation: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: StandIn, *others: Any) -> Any:
        compares = operation in _ORDERINGS or (operation in _ARITHMETIC and not isinstance(others[0], StandIn))
        if compares and _is_solutions(self):
            return NotImplemented
        return _ask(self, operation, *((*others, self) if reflected else (self, *others)))

    return method


for _name in OPERATIONS.keys() - {"isinstance", "finish"}:
    if f"__{_name}__" not in vars(StandIn):
        setattr(StandIn, f"__{_name}__", _forwarded(_name))
for _name in _ARITHMETIC:
    setattr(StandIn, f"__r{_name}__", _forwarded(_name, reflected=True))
