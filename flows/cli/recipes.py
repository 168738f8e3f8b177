"""`recipes` and `config`: what there is to run, and what it would read."""

import json

from flows.cli.arguments import Settings
from flows.publishing.summary import print_table
from flows.recipes.configuring import RECIPES, load_config, recipe_names
from mcts_core.config import Config
from mcts_core.config.readers import unread, values_of


def recipes() -> None:
    rows = [["recipe", "model", "method", "what it is"]]
    for name in recipe_names():
        loaded, text = load_config(name), (RECIPES / f"{name}.yaml").read_text("utf-8")
        comment = " ".join(line.removeprefix("# ") for line in text.splitlines() if line.startswith("#"))
        rows.append([name, loaded.model, f"{loaded.search.strategy}, {loaded.train.objective}", comment.split(". ")[0]])
    print_table(rows)


def config(recipe: str, /, *, settings: Settings) -> None:
    """
    Args:
        recipe: A shipped recipe or a YAML file.
    """
    loaded, defaults = load_config(recipe, settings), Config.defaults()
    idle = unread(loaded)
    for key, value in values_of(loaded).items():
        changed = key not in defaults or value != defaults[key]
        if key not in idle:
            print(f"{'*' if changed else ' '} {key}={json.dumps(value, ensure_ascii=False)}")
        elif changed:
            print(f"# {key} changes nothing here: it {idle[key]}")
