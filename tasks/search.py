"""Search: grow a tree for each of the round's problems. Each tree is stored the moment it is finished."""

import asyncio
import json
import logging
import secrets
import time
from collections import Counter
from itertools import islice

from infra.machine.progress import progress
from infra.run import Run
from infra.runs.manifest import Details, Manifest
from infra.runs.rounds import BACKLOG
from infra.store.journal import Journal
from infra.tracking.live import LiveFeed
from mcts_core import records
from mcts_core.engine import for_each
from mcts_core.evaluation.health import SearchTally
from mcts_core.learning.scale import Scale
from mcts_core.problems.splits import TRAIN
from mcts_core.problems.types import Problem
from mcts_core.search.budget import problems_within
from mcts_core.search.tree import Tree
from mcts_core.seeds import derive_seed

log = logging.getLogger("mcts_dpo")


def _inputs(run: Run, number: int) -> list[Manifest]:
    """The stages that a round's search depends on."""
    inputs, last = (
        [run.record.require(0, "prepare"), run.record.require(run.plan(number).sampled_by, "train")],
        run.record.get(number - 1, "search"),
    )
    return [*inputs, last] if last and run.plan(number).carries_over else inputs


def _journals(run: Run, number: int) -> tuple[Journal, Journal]:
    """Two journals of an unfinished search: one of its trees, and one of what each attempt and shard spent."""
    inputs = {manifest.name: manifest.fingerprint for manifest in _inputs(run, number)}
    folder = run.writer.partial_folder(number, "search", run.writer.settings(number, "search"), inputs)
    return Journal(run.record.store, f"{folder}/trees"), Journal(run.record.store, f"{folder}/costs")


def _finished(run: Run, trees: Journal) -> dict[int, int]:
    """The places of the problems that have a tree, with its tokens where a budget needs them."""
    names = list(trees.finished())
    if not run.config.search.tokens:
        return dict.fromkeys(map(int, names), 0)
    return {int(n): json.loads(tree)["sampled_tokens"] for n, tree in zip(names, trees.records(names), strict=True)}


def _planned(run: Run, number: int, finished: dict[int, int]) -> int:
    """How many problems the round is to have searched when its current wave ends."""
    budget, most = run.config.search.tokens, run.plan(number).size
    return problems_within(budget, run.config.prompt.response_tokens, most, finished) if budget else most


def needs_another_wave(run: Run, number: int) -> bool:
    """Whether a token budget pays for more problems than the shards have searched.

    Shards search one wave of problems and return, since the next wave is sized from all their trees.
    """
    if not run.config.search.tokens or run.record.get(number, "search"):
        return False
    finished = _finished(run, _journals(run, number)[0])
    return any(place not in finished for place in range(_planned(run, number, finished)))


def search(run: Run, number: int) -> None:
    """Search all of a round's problems in this process, and commit the trees, unless that is done."""
    if not run.record.get(number, "search"):
        search_shard(run, number)
        collect_trees(run, number)


def search_shard(run: Run, number: int, shard: int = 0, shards: int = 1) -> None:
    """Search every `shards`-th problem that has no tree yet. Seeds come from the problem, not from the split."""
    if run.record.get(number, "search"):
        return
    config, started = run.config, time.monotonic()
    trees, costs = _journals(run, number)
    finished = _finished(run, trees)

    def mine() -> range:
        return range(shard, _planned(run, number, finished), shards)

    if set(mine()) <= finished.keys():
        return
    run.try_environment()
    engine = run.engine(run.plan(number).sampled_by)
    searcher = run.bench.searcher(engine, run.prompter, config.search.judge)
    grader, seed, usage = run.bench.grader, derive_seed(config.seed, number), engine.usage
    prompt, cached = usage.prompt, usage.cached

    counts, live = (
        Counter[str](),
        LiveFeed(run.record, config.tracking, number, "search", shard if shards > 1 else None),
    )
    earlier = sum(run.record.summary(each, "search").get("trees", 0) for each in range(number))
    shown = progress(f"Round {number}: search", len(mine()), len(finished.keys() & mine()))
    with live, shown as bar, run.bench.timing() as span:

        async def grow(item: tuple[int, Problem]) -> None:
            tree = await searcher.for_training(item[1], grader, seed)
            await asyncio.to_thread(trees.add, str(item[0]), records.dump(tree))
            finished[item[0]] = tree.sampled_tokens
            bar.advance()
            counts.update(trees=1, solved=tree.solved, tokens=tree.sampled_tokens, open=bool(tree.open_rewards))
            figures = {"progress": bar.done / len(wave)}
            figures |= {} if counts["open"] else {"solved_share": counts["solved"] / counts["trees"]}
            figures["tokens_per_second"] = counts["tokens"] / (time.monotonic() - started)
            live.add(earlier + bar.done, bar.done, len(wave), figures)

        while missing := set(mine()) - finished.keys():
            wave = mine()
            bar.move(len(wave) - len(missing), len(wave))
            todo = (item for item in enumerate(islice(run.plan(number).problems(), wave.stop)) if item[0] in missing)
            run.bench.wait(for_each(todo, grow, config.engine.problems_in_flight))
    spent = {"prompt_tokens": usage.prompt - prompt, "cached_tokens": usage.cached - cached}
    cost = spent | {"seconds": time.monotonic() - started, "busy": span}
    costs.add(secrets.token_hex(4), json.dumps(cost).encode())


def collect_trees(run: Run, number: int) -> None:
    """Join the shards' trees into one file, in the order of the problems, and commit."""
    if run.record.get(number, "search"):
        return
    trees, costs = _journals(run, number)
    tally, spent, outcomes = SearchTally(), Counter[str](), []
    plan = run.plan(number)
    count = _planned(run, number, _finished(run, trees) if run.config.search.tokens else {})
    with run.writer.draft(number, "search", _inputs(run, number)) as draft:
        with (draft.output / "trees.jsonl").open("wb") as lines:
            for record in trees.records(map(str, range(count))):
                tree = records.load(Tree, record)
                tally.add(tree)
                outcomes.append((tree.solved or not tree.outcomes(tree.root), max(tree.open_rewards, default=None)))
                lines.write(record + b"\n")
        if plan.carries_over:
            scale = Scale.of([*run.record.reward_range(number, draft.settings), *tally.extremes])
            solved = [is_solved or (best is not None and scale.is_top(best)) for is_solved, best in outcomes]
            left = plan.backlog().after(solved, run.record.sets[TRAIN], run.config.search.revisit_share)
            (draft.output / BACKLOG).write_bytes(records.dump(left))
        details: Details = {"start": plan.start, "sampled_by": plan.sampled_by, "busy": []}
        for cost in map(json.loads, costs.records(costs.finished())):
            details["busy"] += [cost.pop("busy")] if "busy" in cost else []
            spent.update(cost)
        seconds = spent.pop("seconds", 0) / run.config.flow.search_shards
        summary = run.writer.commit(draft, tally.summary() | dict(spent), details, earlier=seconds).summary
    outcome = (
        f"at a mean reward of {summary['reward']:.3f}"
        if "reward" in summary
        else f"and the model solved {summary['solved']}"
    )
    log.info("Round %d: searched %d problems, %s", number, summary["trees"], outcome)
    if count == plan.size and summary["sampled_tokens"] < 0.95 * (run.config.search.tokens or 0):
        log.warning("Round %d ran out of problems before it had spent search.tokens; raise search.problems", number)
