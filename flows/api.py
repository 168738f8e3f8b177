"""Starting a run from this process: for the command line, and for a script or a notebook."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flows.checks.preflight import preflight, warm_up_trainer
from flows.recipes.configuring import config_for_run
from flows.scheduling.local import prefect_server, require_api
from infra.engines import uses_sglang
from infra.machine.home import set_default_environment
from infra.run import Run
from infra.runs.record import RunRecord
from infra.runs.views.results import RunResult, open_run
from mcts_core.config import Config
from mcts_core.config.loading import as_overrides
from mcts_core.errors import UserError


def config_for(recipe: str | None, out: str, overrides: Sequence[str]) -> Config:
    header = RunRecord(out).header
    if not (recipe or header or overrides):
        raise UserError(f"there is no run in {out} yet; name a recipe, such as self-taught, or a YAML file")
    return config_for_run(header, recipe, overrides)[0]


@contextmanager
def started(recipe: str | None, out: str, overrides: Sequence[str], trains: bool = True) -> Iterator[None]:
    """Find mistakes first. Then start Prefect, the trainer and this process's own imports, side by side."""
    with Run(out, config_for(recipe, out, overrides)) as trial:
        preflight(trial)
        if any(trial.config.flow.pools.model_dump().values()):
            require_api()
        if trains:
            warm_up_trainer(trial)
    embedded = not (uses_sglang(trial.config.engine) or trial.config.flow.pools.evaluate)
    with prefect_server(["flows.loop", "infra.engines.embedded.engine"] if embedded else ["flows.loop"]):
        yield


def run(
    recipe: str | Path | Config | None = None, *, out: str | Path, overrides: Sequence[str] = (), **settings: Any
) -> RunResult:
    """Run a recipe's rounds, or resume or extend the run in `out`, as `mcts-dpo run` does.

    `recipe` is a shipped recipe, a YAML file or a `Config`. Settings change as keywords, such as `rounds=2` and
    `train={"beta": 0.2}`, or as `overrides`, such as `["train.beta=0.2"]`.
    """
    set_default_environment()
    name, whole = ("", recipe.model_dump(mode="json")) if isinstance(recipe, Config) else (str(recipe or ""), {})
    changes = [*as_overrides(whole), *overrides, *as_overrides(settings)]
    with started(name, str(out), changes):
        from flows.loop import improve

        improve(name, str(out), overrides=changes)
    return open_run(out, trust=True)
