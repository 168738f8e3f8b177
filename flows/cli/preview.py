"""`preview`: whether the model can learn from these problems, before any round is paid for."""

import json
from dataclasses import asdict
from itertools import islice

from flows.checks.preflight import preflight, warn_of_unread
from flows.cli.arguments import AsJson, Out, Recipe, Settings, Trust
from flows.publishing.summary import print_table
from flows.recipes.configuring import config_for_run
from flows.scheduling.table import Stage, perform
from infra.run import Run
from infra.runs.record import RunRecord
from infra.runs.trust import needs_trust, stored_code
from mcts_core.config.readers import values_of
from mcts_core.errors import UserError
from mcts_core.evaluation.preview import Preview, preview_of
from mcts_core.problems.splits import TRAIN
from tasks.evaluate import evaluate_set


def _refuse_stored_code(record: RunRecord, recipe: str | None, settings: list[str]) -> None:
    """Raise `UserError` if the config names code that comes from the run, and not from this command."""
    config = config_for_run(record.header, recipe, settings, runs_code=False)[0]
    own = values_of(config_for_run({}, recipe, settings, runs_code=False)[0]) if recipe else {}
    values = values_of(config)
    if keys := [key for key in stored_code(config, settings, values) if own.get(key) != values[key]]:
        raise needs_trust(record, keys)


def _table(found: Preview) -> list[list[str]]:
    shares = {"pass@1": found.pass_at_1, f"pass@{found.samples}": found.pass_at_k}
    rewards = {"mean reward": found.reward, f"best of {found.samples}": found.best_reward}
    cells = {"problems": str(found.problems)}
    cells |= {name: f"{share:.1%}" for name, share in shares.items() if share is not None}
    cells |= {name: f"{reward:.3f}" for name, reward in rewards.items() if reward is not None}
    cells |= {"mixed outcomes": f"{found.mixed:.1%}", "cut off": f"{found.cut_off:.1%}"}
    cells |= {"unscored": str(found.unscored)} if found.unscored else {}
    return [list(cells), list(cells.values())]


def preview(
    recipe: Recipe = None,
    /,
    *,
    out: Out,
    problems: int = 64,
    as_json: AsJson = False,
    trust: Trust = False,
    settings: Settings,
) -> None:
    """
    Args:
        problems: How many training problems to sample. By default, 64.
    """
    if problems < 1:
        raise UserError("--problems must be at least 1")
    record = RunRecord(out)
    if record.header and not trust:
        _refuse_stored_code(record, recipe, settings)
    config, recipes = config_for_run(record.header, recipe, settings)
    with Run(out, config, trusted=trust) as run:
        preflight(run)
        warn_of_unread(run, recipes)
        with run.writer.advancing(recipes):
            perform(run, Stage("prepare"))
            graded = [p for p in run.record.problems(TRAIN) if p.kind != "open"] if TRAIN in run.record.sets else []
            if not graded:
                raise UserError("a preview needs data.train, with problems whose answers can be checked")
            perform(run, Stage("train"))
            # From the end, since the warm start has learned from the beginning.
            stage = evaluate_set(run, 0, "preview", "sample", list(islice(reversed(graded), problems))).stage
            found = preview_of(run.record.predictions(0, stage))
    if as_json:
        print(json.dumps(asdict(found) | {"promising": found.promising, "advice": found.advice}, indent=1))
    else:
        print_table(_table(found))
        print(found.advice)
