"""Search: grow a tree for each of the round's problems. Each tree is stored the moment it is finished."""

import asyncio
import json
import logging
import math
import secrets
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import astuple, replace
from itertools import islice
from typing import Any, NamedTuple

from infra.machine.progress import excerpt, progress
from infra.run import Run
from infra.runs.manifest import Details, Manifest
from infra.runs.rounds import BACKLOG
from infra.runs.writing.writer import Draft
from infra.store.journal import Journal
from infra.tracking.live import LiveFeed
from mcts_core import records
from mcts_core.engine import for_each
from mcts_core.evaluation.health import TallyBySource
from mcts_core.learning.scale import Scale
from mcts_core.problems.types import Problem
from mcts_core.search.budget import cautious_cost, problems_within
from mcts_core.search.tree import Tree
from mcts_core.seeds import derive_seed

log = logging.getLogger("mcts_dpo")
ANSWER_SECONDS = 120  # between two answers that are shown


def _inputs(run: Run, number: int) -> list[Manifest]:
    """The stages that a round's search depends on."""
    plan, last = run.plan(number), run.record.get(number - 1, "search")
    inputs = [*plan.data_inputs(), run.record.require(plan.sampled_by, "train")]
    return [*inputs, last] if last and plan.carries_over else inputs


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
    if not budget:
        return most
    configs = [run.config, *map(run.config.for_source, run.own_tasks.values())]
    return problems_within(budget, max(map(cautious_cost, configs)), most, finished)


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
    config, plan, started = run.config, run.plan(number), time.monotonic()
    trees, costs = _journals(run, number)
    finished = _finished(run, trees)

    def current_wave() -> range:
        """The places of this shard's problems. Under a token budget, they grow until that is spent."""
        return range(shard, _planned(run, number, finished), shards)

    if set(current_wave()) <= finished.keys():
        return
    run.try_environments(plan.problems)
    engine, seed = run.engine(plan.sampled_by), derive_seed(config.seed, number)
    searchers = {task.name: task.searcher(engine, config.search.judge) for task in run.tasks}
    graders = {task.name: task.bench.grader for task in run.tasks}
    before = replace(engine.usage)

    with _Progress(run, number, shard if shards > 1 else None) as shown, run.bench.timing() as span:

        async def grow(item: tuple[int, Problem]) -> None:
            """Search one problem, and store its tree under the problem's place in the round."""
            place, problem = item
            task = run.task(problem.origin).name
            tree = await searchers[task].for_training(problem, graders[task], seed)
            tree.task = task
            await asyncio.to_thread(trees.add, str(place), records.dump(tree))
            finished[place] = tree.sampled_tokens
            shown.add(place, tree)

        while missing := set(current_wave()) - finished.keys():
            wave = current_wave()
            shown.begin_wave(len(wave) - len(missing), len(wave))
            todo = (item for item in enumerate(islice(plan.problems(), wave.stop)) if item[0] in missing)
            run.bench.wait(for_each(todo, grow, run.bench.problems_in_flight))
    cost = {
        "prompt_tokens": engine.usage.prompt - before.prompt,
        "cached_tokens": engine.usage.cached - before.cached,
        "seconds": time.monotonic() - started,
        "busy": span,
    }
    costs.add(secrets.token_hex(4), json.dumps(cost).encode())


class _Progress(ExitStack):
    """Shows a search while it runs: as a bar, as live figures, and now and then by one of its answers."""

    _last_answer = -math.inf  # when this process last showed one

    def __init__(self, run: Run, number: int, shard: int | None) -> None:
        super().__init__()
        self._bar = self.enter_context(progress(f"Round {number} of {run.config.rounds}: search"))
        self._live = self.enter_context(LiveFeed(run.record, run.config.tracking, number, "search", shard))
        self._earlier_trees = sum(run.record.summary(each, "search").get("trees", 0) for each in range(number))
        # This round's own share would mislead until its end, since a search that begins right is the first to finish.
        earlier = run.record.summary(number - 1, "search").get("first_try")
        if earlier is not None:
            self._bar.note = f"{earlier:.0%} were right at the first try in round {number - 1}"
        self._counts, self._started, self._total = Counter[str](), time.monotonic(), 0

    def begin_wave(self, done: int, total: int) -> None:
        self._total = total
        self._bar.move(done, total)

    def add(self, place: int, tree: Tree) -> None:
        """Count the finished tree of the problem at this place in the round."""
        counts, bar, first = self._counts, self._bar, tree.first_answer
        counts.update(trees=1, solved=tree.solved, tokens=tree.sampled_tokens, open=bool(tree.open_rewards))
        figures = {"progress": (bar.done + 1) / self._total}
        if not counts["open"]:  # where a reward has no threshold, nothing is right
            figures["solved_share"] = counts["solved"] / counts["trees"]
        figures["tokens_per_second"] = counts["tokens"] / (time.monotonic() - self._started)
        bar.advance()
        self._live.add(self._earlier_trees + bar.done, bar.done, self._total, figures)
        # The answer at a fixed place is a fair one, where the first to finish is mostly right.
        if place == 0 and first and time.monotonic() - _Progress._last_answer > ANSWER_SECONDS:
            _Progress._last_answer = time.monotonic()
            outcome = first.verdict or "ungraded" if first.reward is None else f"reward {first.reward:.3g}"
            log.info("  Asked: %s\n  Answered (%s): %s", excerpt(tree.question), outcome, excerpt(tree.text(first)))


def collect_trees(run: Run, number: int) -> None:
    """Join the shards' trees into one file, in the order of the problems, and commit."""
    if run.record.get(number, "search"):
        return
    trees, costs = _journals(run, number)
    plan, tally, outcomes = run.plan(number), TallyBySource(), []
    count = _planned(run, number, _finished(run, trees) if run.config.search.tokens else {})
    with run.writer.draft(number, "search", _inputs(run, number)) as draft:
        with (draft.output / "trees.jsonl").open("wb") as lines:
            for record in trees.records(map(str, range(count))):
                tree = records.load(Tree, record)
                tally.add(tree)
                outcomes.append(_Outcome.of(tree))
                lines.write(record + b"\n")
        if plan.carries_over:
            _write_backlog(run, draft, outcomes, tally)
        spent, busy = _total_costs(costs)
        details = Details(start=plan.start, sampled_by=plan.sampled_by, busy=busy)
        if run.own_tasks:
            details["ranges"] = tally.ranges
        shard_seconds = spent.pop("seconds", 0) / run.config.flow.search_shards
        summary: dict[str, Any] = tally.summary(by_source=bool(run.own_tasks)) | dict(spent)
        run.writer.commit(draft, summary, details, earlier=shard_seconds)
    log.info("Round %d: searched %s", number, _describe(summary))
    for name, figures in summary.get("by_source", {}).items():
        log.info("  %s: %s", name, _describe(figures))
    if count == plan.size and summary["sampled_tokens"] < 0.95 * (run.config.search.tokens or 0):
        log.warning("Round %d ran out of problems before it had spent search.tokens; raise search.problems", number)


class _Outcome(NamedTuple):
    """How the search of one problem ended, as far as that decides whether a later round tries it again."""

    task: str
    is_settled: bool
    """Whether it was solved, or has no grade to improve on."""
    best_reward: float | None
    """The highest of its rewards that no threshold makes right or wrong."""

    @classmethod
    def of(cls, tree: Tree) -> "_Outcome":
        return cls(tree.task, tree.solved or not tree.outcomes(tree.root), max(tree.open_rewards, default=None))


def _write_backlog(run: Run, draft: Draft, outcomes: list[_Outcome], tally: TallyBySource) -> None:
    """Store where the next round goes on, and which problems it may revisit, since they fell short."""
    scales = {"": Scale.of([*run.record.reward_range(draft.round, draft.settings), *tally.whole.extremes])}
    if run.own_tasks:
        earlier = run.record.task_scales(draft.round)
        for task, ends in tally.ranges.items():
            scales[task] = Scale.of([*ends, *astuple(earlier[task])] if task in earlier else ends)
    solved = [is_settled or (best is not None and scales[task].is_top(best)) for task, is_settled, best in outcomes]
    plan = run.plan(draft.round)
    left = plan.backlog().after(solved, plan.training_set.size, run.config.search.revisit_share)
    (draft.output / BACKLOG).write_bytes(records.dump(left))


def _total_costs(costs: Journal) -> tuple[Counter[str], list[list[float]]]:
    """What all attempts and shards have spent, and the spans of time in which they worked."""
    spent, busy = Counter[str](), []
    for cost in map(json.loads, costs.records(costs.finished())):
        if "busy" in cost:
            busy.append(cost.pop("busy"))
        spent.update(cost)
    return spent, busy


def _describe(summary: dict[str, Any]) -> str:
    text = f"{summary['trees']} problems"
    if "reward" in summary:
        text += f", at a mean reward of {summary['reward']:.3f}"
    elif "solved" in summary:
        text += f", and the model solved {summary['solved']}"
    if "first_reward" in summary:
        text += f"; {summary['first_reward']:.3f} at the first try"
    elif "first_try" in summary:
        text += f"; {summary['first_try']:.0%} right at the first try"
    return text
