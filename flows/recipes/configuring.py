"""From a recipe's name or a YAML file, and overrides, to a config."""

import difflib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mcts_core.config import Config, apply_overrides, flatten, read_yaml, validate
from mcts_core.config.history import fill_in
from mcts_core.config.loading import merged
from mcts_core.config.readers import defaults_of_methods, values_of, with_values
from mcts_core.config.secrets import refuse_secrets
from mcts_core.errors import UserError

RECIPES = Path(__file__).parent
FIRST_RELEASE = RECIPES / "first-release.json"  # for runs that remember no recipe
MAX_BASES = 8
Recipes = dict[str, dict[str, Any]]


def recipe_names() -> list[str]:
    return sorted(file.stem for file in RECIPES.glob("*.yaml"))


def _read(recipe: str, beside: Path, known: Recipes, depth: int = 0) -> dict[str, Any]:
    """A file may name another as its `base`, and then holds only what differs. Shipped recipes join `known`."""
    file = beside / Path(recipe).expanduser()
    if recipe not in known and recipe in recipe_names():
        known[recipe] = read_yaml(RECIPES / f"{recipe}.yaml")
    if recipe not in known and not file.is_file():
        nearest = difflib.get_close_matches(recipe, recipe_names(), n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"the recipes are {', '.join(recipe_names())}"
        raise UserError(f"there is no recipe or file `{recipe}`; {hint}")
    if depth > MAX_BASES:
        raise UserError(f"{file} is its own base")
    values = dict(known[recipe]) if recipe in known else read_yaml(file)
    if "base" not in values:
        return values
    return merged(_read(str(values.pop("base")), file.parent, known, depth + 1), values)


def load_config(recipe: str | None, overrides: Sequence[str] = (), stored: dict[str, Any] | None = None) -> Config:
    """Without a recipe, the overrides apply to `stored`, the config that a run last ran with."""
    return config_for_run({"config": stored or {}, "recipes": {}}, recipe, overrides)[0]


def config_for_run(
    header: Mapping[str, Any], recipe: str | None, overrides: Sequence[str], runs_code: bool = True
) -> tuple[Config, Recipes]:
    """The config that a command means for the run with this header, and the shipped recipes for it to remember.

    A run reads a shipped recipe as it was at first use, so an upgrade changes nothing midway. A user's own
    file is read anew. With `runs_code`, a user's methods are imported, for the defaults that they declare.
    """
    known = (
        json.loads(FIRST_RELEASE.read_text()) if header and "recipes" not in header else dict(header.get("recipes", {}))
    )
    values = _read(recipe, Path(), known) if recipe else header.get("config", {})
    stored, implied = flatten(header.get("config", {})), header.get("implied", {})
    given = apply_overrides(values, overrides)
    config = validate(Config, fill_in(given, implied))
    if runs_code and (declared := defaults_of_methods(config, stored)):
        # What a run has stored was not all chosen: a new method's defaults replace those that it merely implied.
        chosen = flatten(given if recipe else apply_overrides({}, overrides))
        chosen |= {} if recipe else {key: value for key, value in stored.items() if value != implied.get(key)}
        config = with_values(config, {key: value for key, value in declared.items() if key not in chosen})
    refuse_secrets(values_of(config), header.get("config", {}))
    return config, known
