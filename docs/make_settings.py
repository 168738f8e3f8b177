"""Writes settings.md from the config classes: python docs/make_settings.py"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from mcts_core.config import Config, Source
from mcts_core.config.practice import PracticeConfig
from mcts_core.config.readers import Setting, settings_of

INTRODUCTION = """\
# Settings

Set these in a YAML file, or as `key=value` on the command line. A file may begin with `base: RECIPE` (or another
file) and hold only what differs. Lists and mappings are written in YAML's brackets:
`'data.train=[gsm8k, {source: math, count: 500}]'`. Relative paths start from the working folder.

The column *changes* names the stages whose result a setting changes. A setting of search, pairs or train
may [change from the next round on](operations.md#changing-settings), and so may `data.train`. Once any other stage
has finished, another value is refused, and needs a [fork](experiments.md). A setting with nothing in that column may
change at any time. So may one marked *rounding*, but forks, sweeps and `eval` do not reuse work that was done with
another value of it.

A setting that only some methods read says which. If you change one that nothing in your run reads, you are told before
the run starts. `mcts-dpo config smoke` prints just the settings that a recipe's methods read.

No setting may hold a secret, since settings are stored and published: pass keys in the environment.

`docs/make_settings.py` writes this page.
"""
COMMON = (
    "model rounds data.train data.test prompt.response_tokens prompt.examples grading.function search.strategy "
    "search.problems search.tokens search.leaves train.objective train.learning_rate train.lora.rank flow.keep_models"
)
STAGES = {"tree": "search", "warm_start": "warm start", "sample": "evaluate", "judge": "evaluate"}
SAME_AS = {"eval.judge": "search.judge", "sandbox": "grading.sandbox"}


def stages(setting: Setting) -> str:
    named = (STAGES.get(work, work) for mark in setting.marks if mark.how == "result" for work in mark.work)
    return ", ".join(dict.fromkeys(named)) or ("rounding" if any(m.how == "rounding" for m in setting.marks) else "")


def row(setting: Setting) -> str:
    field = setting.field
    default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
    meaning = " ".join(field.description.split())
    if get_origin(field.annotation) is Literal:
        meaning += " One of " + ", ".join(f"`{value}`" for value in get_args(field.annotation)) + "."
    if setting.readers:
        meaning += " *Read by " + ", ".join(f"`{name}`" for name in setting.readers) + ".*"
    return f"| `{setting.key}` | {default} | {stages(setting)} | {meaning} |"


def rows(model: type[BaseModel]) -> Iterator[str]:
    for setting in settings_of(model):
        section = next((name for name in SAME_AS if setting.key.startswith(f"{name}.")), None)
        if not section or setting.key == "eval.judge.kind":
            yield row(setting)
        else:
            yield f"| `{section}` | | | Has the keys of `{SAME_AS[section]}`. |"


def page() -> str:
    by_key = {line.split("`")[1]: line for line in rows(Config)}
    sections = {"The ones that most runs change": [by_key[key] for key in COMMON.split()]}
    for line in dict.fromkeys(rows(Config)):
        head, dot, _ = line.split("`")[1].partition(".")
        sections.setdefault(f"`{head}`" if dot else "The run", []).append(line)
    sections |= {
        "A data source": list(rows(Source)),
        "`mcts-dpo data build`": list(dict.fromkeys(rows(PracticeConfig))),
    }
    header = ["| setting | default | changes | meaning |", "|---|---|---|---|"]
    return INTRODUCTION + "".join(
        f"\n## {title}\n\n" + "\n".join(header + body) + "\n" for title, body in sections.items()
    )


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page())
