"""The quick checks that come before any server or model starts."""

from itertools import islice

from infra import models, sources
from infra.engines import uses_sglang
from infra.engines.sglang_server import launch_command
from mcts_core.config import TINY_MODEL
from mcts_core.errors import UserError
from tasks.prepare import source_checksums
from tasks.record import find_run
from tasks.run import Run

ROWS_TRIED = 1000


def preflight(run: Run) -> None:
    """Raise `UserError` for what is sure to fail. Stages on work pools may see files that this machine does not."""
    run.check()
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
                for _ in islice(sources.problems(source), ROWS_TRIED):
                    pass
    if not pools.pairs and not run.get(1, "pairs"):
        for source in [*config.train.data, *config.train.ptx_data]:
            if not find_run(source.source):
                sources.local_file(source)
    if uses_sglang(config.engine) and not config.engine.urls and not (pools.search and pools.evaluate):
        launch_command(config.engine)
    if config.grading.function and not (pools.search and pools.evaluate):
        _ = run.bench.grader
