"""The quick checks that come before any server or model starts."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from typing import Any

from flows.publishing.hook import on_round
from infra import models
from infra.data import sources
from infra.engines import uses_sglang
from infra.engines.sglang.server import launch_command
from infra.run import Run
from infra.runs.record import find_run
from infra.runs.resolving import resolve_model, teacher_for
from infra.store import check_conditional_writes
from infra.task import Task
from infra.trainer import launch
from mcts_core.config import TINY_MODEL, Config, flatten
from mcts_core.config.readers import unread, values_of
from mcts_core.errors import UserError
from mcts_core.learning.pairs import PairRule
from mcts_core.learning.row_loss import RowLoss
from mcts_core.plugins.finding import is_address, source_file
from mcts_core.problems.types import Problem
from mcts_core.search.searcher import strategy_of
from tasks.pairs import check_given_files

log = logging.getLogger("mcts_dpo")
ROWS_TRIED = 1000


def preflight(run: Run) -> None:
    """Raise `UserError` for what is sure to fail. Stages on work pools may see files that this machine does not."""
    run.writer.check()
    if not run.record.store.local(""):
        check_conditional_writes(run.record.store)
    check_plugins(run.config)
    check_given_files(run)
    config, pools = run.config, run.config.flow.pools
    tried = defaultdict[Task, list[Problem]](list)
    prepared = run.record.get(0, "prepare")
    if not (prepared or pools.prepare):
        if config.rounds and not (config.data.train or config.data.frozen or config.train.data):
            raise UserError("there is nothing to learn from; set data.train, or train.data for given examples")
        if config.model != TINY_MODEL and not find_run(config.model):
            models.local_model(config.model)
        for source in [] if config.data.frozen else config.data.sources:
            if sources.local_file(source):
                task = run.task(sources.source_name(source))
                tried[task] += islice(sources.problems(source, reader=task.config.row_reader), ROWS_TRIED)
    if not pools.pairs and not run.record.get(1, "pairs"):
        for source in [*config.train.data, *config.train.ptx_data]:
            if not find_run(source.source):
                sources.local_file(source)
    if config.train.teacher_model and config.model != TINY_MODEL and not pools.train:
        teacher_for(resolve_model(config.model), config.train.teacher_model)
    if uses_sglang(config.engine) and not config.engine.urls and not (pools.search and pools.evaluate):
        launch_command(config.engine)
    for task in run.tasks if not (pools.search and pools.evaluate) else ():
        if task.config.grading.function:
            task.bench.grader.check(tried[task], bool(task.config.environment.factory))
        if task.bench.environment:
            run.bench.wait(task.bench.environment.toolsets())


def warn_of_edited_held_out_files(run: Run) -> None:
    config, prepared = run.config, run.record.get(0, "prepare")
    if not prepared:
        return
    held_out = tuple(source.source for source in [*config.data.validation, *config.data.test, *config.data.guard])
    read = {name: sha for name, sha in prepared.details.get("sources", {}).items() if name.startswith(held_out)}
    for name in sources.edited(read):
        log.warning("%s has changed, but the run keeps its held-out sets, so that its scores stay comparable", name)


def warn_of_unread(run: Run, recipes: Mapping[str, Any]) -> None:
    """Name each setting that the user has changed and that nothing reads. A recipe's own are no fault of theirs."""
    inherited = [run.record.header.get("implied", {}), Config.defaults(), *map(flatten, recipes.values())]
    values = values_of(run.config)
    for key, reason in unread(run.config).items():
        if not any(key in known and known[key] == values[key] for known in inherited):
            log.warning("%s changes nothing here: it %s", key, reason)


def check_plugins(config: Config) -> None:
    """Import each, and validate its options, unless it is only where the pools' workers are."""
    pools, train = config.flow.pools, config.train

    def is_here(name: str, *stages: str | None) -> bool:
        return not (is_address(name) and all(stages)) or bool(source_file(name))

    if is_here(config.search.strategy, pools.search):
        strategy_of(config.search)
    if is_here(config.search.judge.kind, pools.search):
        config.search.judge.definition.factory(config.search.judge)
    if is_here(config.eval.judge.kind, pools.evaluate):
        config.eval.judge.definition.factory(config.eval.judge, "eval.judge")
    if is_here(config.pairs.rule, pools.pairs):
        PairRule(config.pairs, config.prompt.max_tokens)
    RowLoss(train)
    on_round(config)
    judges_are_here = is_here(config.search.judge.kind, pools.search) and is_here(
        config.eval.judge.kind, pools.evaluate
    )
    if conflict := config.conflict() if judges_are_here else train.definition.conflict(train):
        raise UserError(conflict)
    for source in [*config.data.sources, *train.data, *train.ptx_data]:
        if is_here(source.source, pools.prepare):
            sources.function_of(source)


def warm_up_trainer(run: Run) -> None:
    """Let the trainer's imports begin, if this process has training ahead of it."""
    config = run.config
    first = 0 if config.warm_start.problems else 1
    is_trained = all(run.record.get(number, "train") for number in range(first, config.rounds + 1))
    if not (config.flow.pools.train or is_trained):
        launch.warm_up(config.trainer)
