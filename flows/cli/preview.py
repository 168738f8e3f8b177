"""`preview`: whether the model can learn from these problems, before any round is paid for."""

import json
from dataclasses import asdict
from itertools import islice

from flows.checks.preflight import preflight, warn_of_unread
from flows.cli.arguments import AsJson, Out, Recipe, Settings
from flows.publishing.summary import print_table
from flows.recipes.configuring import config_for_run
from flows.scheduling.work import Stage, perform
from infra.run import Run
from infra.runs.record import RunRecord
from mcts_core.errors import UserError
from mcts_core.evaluation.prospects import prospects
from mcts_core.problems.splits import TRAIN
from tasks.evaluate import evaluate_set


def preview(
    recipe: Recipe = None, /, *, out: Out, problems: int = 64, as_json: AsJson = False, settings: Settings
) -> None:
    """
    Args:
        problems: How many training problems to sample. By default, 64.
    """
    if problems < 1:
        raise UserError("--problems must be at least 1")
    config, recipes = config_for_run(RunRecord(out).header, recipe, settings)
    with Run(out, config) as run:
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
            found = prospects(run.record.predictions(0, stage))
    if as_json:
        print(json.dumps(asdict(found) | {"promising": found.promising, "advice": found.advice}, indent=1))
    else:
        header = ["problems", "pass@1", f"pass@{found.samples}", "mixed outcomes", "cut off"]
        shares = (found.pass_at_1, found.pass_at_k, found.mixed, found.cut_off)
        print_table([header, [str(found.problems), *(f"{share:.1%}" for share in shares)]])
        print(found.advice)
