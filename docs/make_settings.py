"""Writes settings.md from the config classes: python docs/make_settings.py"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from mcts_core.config import Config, Source
from mcts_core.config.practice import PracticeConfig

INTRODUCTION = """\
# Settings

Set these in a YAML file, or as `key=value` on the command line. A file may begin with `base: RECIPE` (or another
file) and hold only what differs. Lists and mappings are written in YAML's brackets:
`'data.train=[gsm8k, {source: math, count: 500}]'`. Relative paths start from the working folder.

`rounds`, `eval.every`, `eval.test`, `eval.modes`, and all of `engine`, `trainer`, `flow` and `tracking` may change at
any time. A change to another setting is refused once a finished stage depends on it.

`docs/make_settings.py` writes this page.
"""
COMMON = (
    "model rounds data.train data.test prompt.response_tokens prompt.examples grading.function search.strategy "
    "search.problems search.tokens search.leaves train.objective train.learning_rate train.lora.rank flow.keep_models"
)
SAME_AS = {"eval.judge": "search.judge", "sandbox": "grading.sandbox"}


def rows(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        key = prefix + name
        if key in SAME_AS:
            yield f"| `{key}` | | Has the keys of `{SAME_AS[key]}`. |"
        elif isinstance(field.default, BaseModel):
            yield from rows(type(field.default), f"{key}.")
        else:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            meaning = " ".join(field.description.split())
            if get_origin(field.annotation) is Literal:
                meaning += " One of " + ", ".join(f"`{value}`" for value in get_args(field.annotation)) + "."
            yield f"| `{key}` | {default} | {meaning} |"


def page() -> str:
    by_key = {row.split("`")[1]: row for row in rows(Config)}
    sections = {"The ones that most runs change": [by_key[key] for key in COMMON.split()]}
    for row in rows(Config):
        head, dot, _ = row.split("`")[1].partition(".")
        sections.setdefault(f"`{head}`" if dot else "The run", []).append(row)
    sections |= {"A data source": list(rows(Source)), "`mcts-dpo data build`": list(rows(PracticeConfig))}
    header = ["| setting | default | meaning |", "|---|---|---|"]
    return INTRODUCTION + "".join(
        f"\n## {title}\n\n" + "\n".join(header + body) + "\n" for title, body in sections.items()
    )


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page())
