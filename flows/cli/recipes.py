"""`recipes` and `config`: what there is to run, and what it would read."""

import json

from flows.cli.arguments import Settings
from flows.publishing.summary import print_table
from flows.recipes.configuring import RECIPES, load_config, recipe_names
from mcts_core.config import Config
from mcts_core.config.readers import unread, values_of

FOR_NEWCOMERS = ("smoke", "self-taught", "real-problems", "tool-use", "recommended", "grpo")


def recipes() -> None:
    rows = [["recipe", "model", "what it is"]]
    for name in FOR_NEWCOMERS:
        text = (RECIPES / f"{name}.yaml").read_text("utf-8")
        comment = " ".join(line.removeprefix("# ") for line in text.splitlines() if line.startswith("#"))
        rows.append([name, load_config(name).model, comment.split(". ")[0].removesuffix(".")])
    print_table(rows)
    print("\nFor the paper's method and for experiments (`mcts-dpo config NAME` shows one):\n")
    others = {name: load_config(name) for name in recipe_names() if name not in FOR_NEWCOMERS}
    rows = [[name, each.model, f"{each.search.strategy}, {each.train.objective}"] for name, each in others.items()]
    print_table([["recipe", "model", "method"], *rows])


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
