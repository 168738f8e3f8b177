"""Reading a run runs none of the code that it names. It may be a stranger's."""

from collections.abc import Collection, Sequence

from infra.runs.own_settings import USES
from infra.runs.plugins import KeptPlugins
from infra.runs.record import RunRecord, find_run
from mcts_core.config import Config, apply_overrides, flatten, validate
from mcts_core.config.data import JUDGE
from mcts_core.config.environment import PYTHON
from mcts_core.config.readers import defaults_of_methods, plugins_in, values_of, with_values
from mcts_core.config.secrets import refuse_secrets
from mcts_core.errors import UserError

OWN_TASKS = tuple(f"data.{use}" for use in USES)  # their sources may name a grader and an environment
GRADING: tuple[str, ...] = ("grading.function", "grading.judge.endpoint", "grading.sandbox.unsafe_run_without_sandbox")
GRADING += OWN_TASKS
ENGINE = ("engine.command", "engine.arguments")
SERVING = (*ENGINE, "environment.tools", "environment.factory", "environment.agent", "environment.mcp")


def stored_code(config: Config, overrides: Sequence[str], uses: Collection[str]) -> list[str]:
    """Those of the settings in `uses` that would run code, and that the reader has not set in `overrides`."""
    runs_code = set(plugins_in(values_of(config))) - {*OWN_TASKS}  # reading a run reads none of its sources again
    for use in USES:
        if any(source.grading or source.environment for source in getattr(config.data, use)):
            runs_code.add(f"data.{use}")
    if JUDGE in config.grading.functions:  # it would be sent the reader's key
        runs_code.add("grading.judge.endpoint")
    if PYTHON in config.environment.tools and config.grading.sandbox.unsafe_run_without_sandbox:
        runs_code.add("environment.tools")
    if config.environment.mcp:
        runs_code.add("environment.mcp")
    if config.engine.command:
        runs_code.add("engine.command")
    if any(flag.startswith(("--trust", "--config")) for flag in config.engine.arguments):
        runs_code.add("engine.arguments")
    if config.grading.sandbox.unsafe_run_without_sandbox:
        runs_code.add("grading.sandbox.unsafe_run_without_sandbox")
    own = tuple(f"{override.partition('=')[0].strip()}." for override in overrides)
    return [key for key in uses if key in runs_code and not f"{key}.".startswith(own)]


def config_to_read(record: RunRecord, overrides: Sequence[str], uses: Collection[str], trust: bool) -> Config:
    """The run's config with the reader's changes, for a command that will act on the settings in `uses`."""
    config = validate(Config, apply_overrides(record.header["config"], overrides))
    refuse_secrets(values_of(config), record.header["config"])
    if trust:
        KeptPlugins(record).restore()
    elif keys := stored_code(config, overrides, uses):
        raise needs_trust(record, keys)
    return config


def needs_trust(record: RunRecord, keys: Sequence[str]) -> UserError:
    return UserError(
        f"this would run code that {record.address} names, in {' and '.join(keys)}. If you trust the run, add "
        f"--trust (in Python, trust=True); or set {keys[0]} yourself"
    )


def config_of(model: str, overrides: Sequence[str], uses: Collection[str], trust: bool) -> Config:
    """A run's own config, or the defaults for any other model."""
    if found := find_run(model):
        return config_to_read(found[0], overrides, uses, trust)
    config = validate(Config, apply_overrides({"model": model, "rounds": 0}, overrides))
    refuse_secrets(values_of(config), {})
    chosen = flatten(apply_overrides({}, overrides))
    return with_values(config, {k: v for k, v in defaults_of_methods(config, {}).items() if k not in chosen})
