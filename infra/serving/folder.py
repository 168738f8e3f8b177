"""Writing the folder that `mlflow.pyfunc.load_model` opens."""

import json
import platform
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import yaml
from jinja2 import TemplateError

from infra import models
from infra.runs.own_settings import own_tasks
from infra.runs.record import RunRecord
from infra.serving.mcts_dpo_model import OPTIONS
from infra.trainer.job import ADAPTER
from mcts_core.problems.types import Problem, Question
from mcts_core.text.prompts import Prompter
from mcts_core.text.thinking import CLOSING

WEIGHTS = "data/weights"  # where the loader looks first, before it goes to the store
MOST_EXCHANGES = 16  # before the question
_LOADER, _SLOT = Path(__file__).with_name("mcts_dpo_model.py"), "\ue000"


def _chat_frames(prompter: Prompter, blank: Question) -> dict[str, list[str]]:
    """By a conversation's roles: the text around its messages. The served model then needs none of our code."""
    frames = {}
    for opening in ((), ("system",)):
        for exchanges in range(MOST_EXCHANGES + 1):
            roles = (*opening, *("user", "assistant") * exchanges)
            with suppress(TemplateError):  # some templates take no system message
                text = prompter.prompt_text(replace(blank, earlier=tuple((role, _SLOT) for role in roles)))
                frames[" ".join([*roles, "user"])] = text.split(_SLOT)
    return frames


def write_model_folder(run: RunRecord, number: int, folder: Path) -> None:
    """Write a round's model for MLflow, all but its weights. It has the prompt of the commonest kind of problem."""
    kinds = run.summary(0, "prepare")["kinds"].get("train") or {"open": 1}
    kind = max(kinds, key=kinds.__getitem__)
    like = (problem for problem in (run.problems("train") if "train" in run.sets else ()) if problem.kind == kind)
    typical = next(like, Problem())
    own = own_tasks(run, run.config).get(typical.origin)
    config = run.config.for_source(own) if own else run.config
    prompter = models.load_prompter(run.starting_model(), config.prompt)
    blank = Question("", kind, _SLOT, instruction=typical.instruction)
    adapter = None if run.model_address(number) else run.model_address(number, ADAPTER)
    whole = 0 if adapter else number  # the round whose whole model is loaded
    settings = config.prompt.model_dump(include={"stop", "response_tokens", "max_tokens"}) | {
        "address": run.model_address(whole),
        "revision": run.trained_by(whole).details.get("revision"),
        "adapter": adapter,
        "round": f"{run.address}@{number}",
        "frame": prompter.prompt_text(blank).split(_SLOT),
        "chats": _chat_frames(prompter, blank),
        "bos": prompter.begin(""),
        "end_tokens": sorted(prompter.end_tokens),
        "opening": prompter.opening,
        "closings": list(CLOSING.values()),
        "family": "AutoModelForImageTextToText"
        if models.has_vision_tower(run.starting_model())
        else "AutoModelForCausalLM",
    }
    needed = ["mlflow", "torch", "transformers", *(["boto3"] if run.address.startswith("s3://") else [])]
    needed += ["peft"] if adapter else []
    packages = [f"{name}>={version(name).partition('+')[0]}" for name in needed]
    environment = {"python": platform.python_version(), "build_dependencies": ["pip"], "dependencies": packages}
    flavor = {"loader_module": _LOADER.stem, "code": "code", "data": "data", "env": {"virtualenv": "python_env.yaml"}}
    # MLflow passes on only the `params` that a signature names.
    params = [
        {"name": name, "type": "long" if isinstance(default, int) else "double", "default": default, "shape": None}
        for name, default in OPTIONS.items()
    ]
    model = {"flavors": {"python_function": flavor | {"python_version": environment["python"]}}}
    files = {
        "MLmodel": yaml.safe_dump(
            model | {"signature": {"inputs": None, "outputs": None, "params": json.dumps(params)}}
        ),
        "python_env.yaml": yaml.safe_dump(environment),
        "requirements.txt": "\n".join(packages),
        "data/settings.json": json.dumps(settings),
        f"code/{_LOADER.name}": _LOADER.read_text("utf-8"),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, "utf-8")
