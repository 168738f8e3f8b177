"""From YAML and `key=value` overrides to a validated config, with errors that a person can act on."""

import copy
import difflib
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, get_args

import chardet
import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from mcts_core.errors import UserError

MAX_CONFIG_BYTES = 1 << 20
_UNREADABLE = (yaml.YAMLError, RecursionError, ValueError, LookupError, AttributeError)  # the last from `!!bool x`
Model = TypeVar("Model", bound=BaseModel)

# Settings whose keys are the user's own. Each is compared whole, so that a new key counts as a change.
FREE_FORM = ("template_arguments", "options")


class _Loader(yaml.SafeLoader):
    """Numbers are decimal and dates are text. PyYAML would read 010 as 8, 1:30 as 90, and 1e-3 as no number."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if number := re.fullmatch(
            r"[-+]?(?:(0|[1-9][\d_]{0,99})|(?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)?|\d+e[-+]?\d+)", value, re.I | re.A
        ):
            return f"tag:yaml.org,2002:{'int' if number[1] else 'float'}"
        return self.DEFAULT_SCALAR_TAG if tag.endswith((":int", ":timestamp")) or ":" in value else tag

    def construct_document(self, node: yaml.Node) -> Any:
        """Aliases of aliases let a few lines stand for gigabytes."""

        @functools.cache
        def size(part: Any) -> int:
            inside = part if isinstance(part, tuple) else part.value
            return 1 + (len(inside) if isinstance(inside, str) else sum(map(size, inside)))

        if size(node) > MAX_CONFIG_BYTES:
            raise yaml.MarkedYAMLError(problem="its aliases stand for over 1 MB, which is too large for a config")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # PyYAML would keep the last of two equal keys, and so drop a whole section without a word.
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise UserError(f"{path} is over 1 MB, which is too large for a config")
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    try:
        values = yaml.load(
            content.decode(chardet.detect(content, max_bytes=MAX_CONFIG_BYTES)["encoding"] or "utf-8"), _Loader
        )
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: {error.problem}") from None
    except _UNREADABLE:
        raise UserError(f"{path} is not YAML text") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold settings as `key: value` lines")
    return values


def apply_overrides(values: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """Apply `a.b=value` strings. A value is read as YAML where that gives a number, list or mapping."""
    result = copy.deepcopy(dict(values))
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UserError(f"`{override}` is not an override; write key=value, as in rounds=3")
        *parents, last = key.strip().split(".")
        section = result
        for name in parents:
            if isinstance(section.get(name), list) and len(section[name]) == 1:
                section[name] = section[name][0]
            if isinstance(section.get(name), str):  # the short form of a data source
                section[name] = {"source": section[name]}
            if section.get(name) is None:
                section[name] = {}
            section = section[name]
            if not isinstance(section, dict):
                raise UserError(f"cannot set {key}: `{name}` is not a single section; give its whole value")
        # A name such as 1.10 keeps its zero. A setting that wants a number reads it from the text.
        as_typed = re.fullmatch(r"\d+\.\d*[1-9]0+", text) and not set(parents) & {*FREE_FORM}
        section[last] = text if as_typed else _parse_value(text)
    return result


def as_overrides(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Nested settings as the strings that `apply_overrides` takes. A data source is one value."""
    for name, value in values.items():
        if isinstance(value, Mapping) and value and not name.endswith(FREE_FORM) and "source" not in value:
            yield from as_overrides(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}={to_json(value).decode()}"


def _parse_value(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        value = yaml.load(text, _Loader)
    except _UNREADABLE:
        return text
    quoted = text[:1] in ("'", '"')
    # `Q: {question}` is a template, though YAML would call it a mapping.
    bracketed = text[:1] in ("[", "{") and "{question}" not in text
    return value if text and (quoted or bracketed or isinstance(value, int | float | None)) else text


def validate(model: type[Model], values: Mapping[str, Any], prefix: str = "") -> Model:
    """`prefix` is where the model's keys stand in the config."""
    try:
        return model.model_validate(values)
    except ValidationError as invalid:
        raise UserError("; ".join(_explain(model, error, prefix) for error in invalid.errors()[:5])) from None


def _explain(model: type[BaseModel], error: Mapping[str, Any], prefix: str) -> str:
    key = prefix + ".".join(str(part) for part in error["loc"] if not isinstance(part, int))
    if error["type"] == "extra_forbidden":
        known = list(_keys(model, prefix))
        same_name = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
        nearest = difflib.get_close_matches(key, same_name or known, n=1, cutoff=0 if same_name else 0.5)
        return f"unknown setting {key}" + (f"; did you mean {nearest[0]}?" if nearest else "")
    if error["type"] == "missing":
        return f"{key} must be set"
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    return f"{key}: {message}" if key else message


def _keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + (field.alias or name)
            yield from _keys(field.annotation, f"{prefix}{name}.")
    for argument in get_args(annotation):
        yield from _keys(argument, prefix)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        nested = isinstance(value, dict) and name not in FREE_FORM
        flat |= flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings with the `changes` laid over them. A data source is replaced whole."""
    result = dict(base)
    for key, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(base.get(key), dict) and "source" not in value
        result[key] = merged(base[key], value) if is_nested else value
    return result
