"""The quick checks that come before any server or model starts."""

from itertools import islice

from infra import models, sources
from infra.engines import uses_sglang
from infra.engines.sglang_server import launch_command
from infra.runs.record import find_run
from infra.runs.run import Run
from infra.store import check_conditional_writes
from mcts_core.config import TINY_MODEL, Config
from mcts_core.errors import UserError
from mcts_core.learning.objectives import RowLoss
from mcts_core.pairs import PairRule
from mcts_core.plugins.finding import is_address, source_file
from mcts_core.search.judges import judge_factory
from mcts_core.search.searcher import strategy_of
from tasks.pairs import check_given_files
from tasks.prepare import source_checksums

ROWS_TRIED = 1000


def preflight(run: Run) -> None:
    """Raise `UserError` for what is sure to fail. Stages on work pools may see files that this machine does not."""
    run.check()
    if not run.store.local(""):
        check_conditional_writes(run.store)
    check_plugins(run.config)
    check_given_files(run)
    config, pools = run.config, run.config.flow.pools
    if prepared := run.get(0, "prepare"):
        for name, checksum in source_checksums(config).items():
            if prepared.details.get("sources", {}).get(name, checksum) != checksum:
                raise UserError(
                    f"{name} has changed since {run.address} froze its problems; restore it, or use another --out"
                )
    elif not pools.prepare:
        if config.rounds and not (config.data.train or config.data.frozen or config.train.data):
            raise UserError("there is nothing to learn from; set data.train, or train.data for given examples")
        if config.model != TINY_MODEL and not find_run(config.model):
            models.local_model(config.model)
        for source in [] if config.data.frozen else [*config.data.train, *config.data.validation, *config.data.test]:
            if sources.local_file(source):
                for _ in islice(sources.problems(source, own_grader=bool(config.grading.function)), ROWS_TRIED):
                    pass
    if not pools.pairs and not run.get(1, "pairs"):
        for source in [*config.train.data, *config.train.ptx_data]:
            if not find_run(source.source):
                sources.local_file(source)
    if uses_sglang(config.engine) and not config.engine.urls and not (pools.search and pools.evaluate):
        launch_command(config.engine)
    if config.grading.function and not (pools.search and pools.evaluate):
        _ = run.bench.grader


def check_plugins(config: Config) -> None:
    """Import each, and validate its options, unless it is only where the pools' workers are."""
    pools, train = config.flow.pools, config.train

    def is_here(name: str, *stages: str | None) -> bool:
        return not (is_address(name) and all(stages)) or bool(source_file(name))

    if is_here(config.search.strategy, pools.search):
        strategy_of(config.search)
    if is_here(config.search.judge.kind, pools.search):
        judge_factory(config.search.judge)
    if is_here(config.eval.judge.kind, pools.evaluate):
        judge_factory(config.eval.judge, "eval.judge")
    if is_here(config.pairs.rule, pools.pairs):
        PairRule(config.pairs, config.prompt.max_tokens)
    RowLoss(train)
    if conflict := train.definition.conflict(train):
        raise UserError(conflict)
    for source in [*config.data.train, *config.data.validation, *config.data.test, *train.data, *train.ptx_data]:
        if is_here(source.source, pools.prepare):
            sources.function_of(source)
