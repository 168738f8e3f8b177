"""The stages of a round, and doing one in this process."""

import time
from dataclasses import dataclass
from typing import Literal

from infra.run import Run
from infra.runs.manifest import stage_name
from mcts_core.plugins.loading import blaming
from tasks import evaluate, pairs, prepare, search, train

StageName = Literal["prepare", "search", "pairs", "train", "evaluate"]
LEASE_POLL_SECONDS = 2


@dataclass(frozen=True)
class Stage:
    """`test` adds the test sets to an evaluation. `shard` is one part of a search, of `shards`."""

    name: StageName
    round: int = 0
    test: bool = False
    shard: int | None = None
    shards: int = 1

    @property
    def lease(self) -> str:
        return stage_name(self.round, self.name) + ("" if self.shard is None else f"-{self.shard}")

    @property
    def title(self) -> str:
        part = "" if self.shard is None or self.shards == 1 else f" {self.shard + 1} of {self.shards}"
        return "prepare" if self.name == "prepare" else f"round {self.round} {self.name}{part}"

    def commits(self, run: Run) -> list[str]:
        """The names under which its results are stored."""
        return evaluate.wanted_stages(run, self.round, self.test) if self.name == "evaluate" else [self.name]

    def is_done(self, run: Run) -> bool:
        return all(run.record.get(self.round, name) for name in self.commits(run))


def perform(run: Run, stage: Stage) -> None:
    """Do a stage in this process, under its own lease. If an orphaned attempt still holds that, wait for it."""
    while run.writer.leases.named(stage.lease).is_held():
        time.sleep(LEASE_POLL_SECONDS)
        run.writer.leases.confirm()
    run.record.files.cache.let_go()  # what this stage needs, it asks for again
    with run.writer.holding(stage.lease), blaming():
        run.writer.plugins.check(run.config)
        if stage.name == "prepare":
            prepare.prepare(run)
        elif stage.name == "search" and stage.shard is not None:
            search.search_shard(run, stage.round, stage.shard, stage.shards)
        elif stage.name == "search":
            search.search(run, stage.round)
        elif stage.name == "pairs":
            pairs.make_pairs(run, stage.round)
        elif stage.name == "train":
            train.train(run, stage.round)
        else:
            evaluate.evaluate(run, stage.round, stage.test)
