"""From a recipe's name or a YAML file, and overrides, to a config."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mcts_core.config import Config, apply_overrides, read_yaml, validate
from mcts_core.errors import UserError

RECIPES = Path(__file__).with_name("recipes")
MAX_BASES = 8


def recipe_names() -> list[str]:
    return sorted(file.stem for file in RECIPES.glob("*.yaml"))


def _read(recipe: str, beside: Path, depth: int = 0) -> dict[str, Any]:
    """A file may name another as its `base`, and then holds only what differs."""
    file = RECIPES / f"{recipe}.yaml" if recipe in recipe_names() else beside / Path(recipe).expanduser()
    if not file.is_file():
        nearest = difflib.get_close_matches(recipe, recipe_names(), n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"the recipes are {', '.join(recipe_names())}"
        raise UserError(f"there is no recipe or file `{recipe}`; {hint}")
    if depth > MAX_BASES:
        raise UserError(f"{file} is its own base")
    values = read_yaml(file)
    return _merge(_read(str(values.pop("base")), file.parent, depth + 1), values) if "base" in values else values


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict) and "source" not in value
        merged[key] = _merge(base[key], value) if nested else value
    return merged


def load_config(recipe: str | None, overrides: Sequence[str] = (), stored: dict[str, Any] | None = None) -> Config:
    """Without a recipe, the overrides apply to `stored`, the config that a run last ran with."""
    values = _read(recipe, Path()) if recipe else stored or {}
    return validate(Config, apply_overrides(values, overrides))
