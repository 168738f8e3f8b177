"""Search: grow a tree for each of the round's problems. Each tree is stored the moment it is finished."""

import asyncio
import json
import logging
import secrets
import time
from collections import Counter
from dataclasses import asdict

from infra.progress import progress
from infra.store.journal import Journal
from mcts_core import records
from mcts_core.engine import for_each
from mcts_core.evaluation.health import SearchTally
from mcts_core.problems.types import Problem
from mcts_core.search.tree import Tree
from mcts_core.seeds import derive_seed
from tasks.record import Manifest
from tasks.rounds import problems_of, round_size, sampling_round, starting_round
from tasks.run import Run, partial_folder
from tasks.settings import stage_settings

log = logging.getLogger("mcts_dpo")


def _inputs(run: Run, number: int) -> list[Manifest]:
    return [run.require(0, "prepare"), run.require(sampling_round(run, number), "train")]


def _journals(run: Run, number: int) -> tuple[Journal, Journal]:
    """One for trees, and one for what each attempt and shard spent."""
    inputs = {manifest.name: manifest.fingerprint for manifest in _inputs(run, number)}
    folder = partial_folder(number, "search", run.with_grader(stage_settings(run.config, number, "search")), inputs)
    return Journal(run.store, f"{folder}/trees"), Journal(run.store, f"{folder}/costs")


def search(run: Run, number: int) -> None:
    if not run.get(number, "search"):
        search_shard(run, number)
        collect_trees(run, number)


def search_shard(run: Run, number: int, shard: int = 0, shards: int = 1) -> None:
    """Search every `shards`-th problem that has no tree yet. Seeds come from the problem, not from the split."""
    if run.get(number, "search"):
        return
    config, started = run.config, time.monotonic()
    trees, costs = _journals(run, number)
    mine = {str(place) for place in range(shard, round_size(run), shards)}
    missing = mine - trees.finished()
    if not missing:
        return
    engine = run.engine(sampling_round(run, number))
    searcher = run.bench.searcher(engine, run.prompter, config.search.judge)
    grader, seed, before = run.bench.grader, derive_seed(config.seed, number), asdict(engine.usage)

    with progress(f"Round {number}: search", len(mine), len(mine) - len(missing)) as bar:

        async def grow(item: tuple[int, Problem]) -> None:
            tree = await searcher.for_training(item[1], grader, seed)
            await asyncio.to_thread(trees.add, str(item[0]), records.dump(tree))
            bar.advance()

        todo = (item for item in enumerate(problems_of(run, number)) if str(item[0]) in missing)
        run.bench.wait(for_each(todo, grow, config.engine.problems_in_flight))
    spent = {
        f"{name}_tokens": count - before[name] for name, count in asdict(engine.usage).items() if name != "sampled"
    }
    costs.add(secrets.token_hex(4), json.dumps(spent | {"seconds": time.monotonic() - started}).encode())


def collect_trees(run: Run, number: int) -> None:
    """Join the shards' trees into one file, in the order of the problems, and commit."""
    if run.get(number, "search"):
        return
    trees, costs = _journals(run, number)
    tally, spent = SearchTally(), Counter[str]()
    with run.draft(number, "search", _inputs(run, number)) as draft:
        with (draft.output / "trees.jsonl").open("wb") as lines:
            for record in trees.records(map(str, range(round_size(run)))):
                tally.add(records.load(Tree, record))
                lines.write(record + b"\n")
        for record in costs.records(costs.finished()):
            spent.update(json.loads(record))
        seconds = spent.pop("seconds", 0) / run.config.flow.search_shards
        details = {"start": starting_round(run, number), "sampled_by": sampling_round(run, number)}
        summary = draft.commit(tally.summary() | dict(spent), details, earlier=seconds).summary
    log.info("Round %d: searched %d problems, and the model solved %d", number, summary["trees"], summary["solved"])
