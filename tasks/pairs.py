"""Pairs: turn the round's trees, or given data, into the examples that the trainer reads."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from infra import models, sources
from mcts_core import records
from mcts_core.config import Config, Source
from mcts_core.config.method import PAIR_OBJECTIVES
from mcts_core.errors import UserError
from mcts_core.learning import given
from mcts_core.learning.examples import Bundle
from mcts_core.learning.packing import cost
from mcts_core.learning.traces import weigh_traces
from mcts_core.pairs import select_pairs
from mcts_core.problems.generators import GENERATORS
from mcts_core.problems.parsing import SkippedRow
from mcts_core.problems.selection import take
from mcts_core.search.tree import Tree
from mcts_core.seeds import derive_seed
from tasks.record import RunRecord, find_run
from tasks.rounds import problems_of
from tasks.run import Run

log = logging.getLogger("mcts_dpo")
EXAMPLES, HELD_OUT, LESSONS = "examples.jsonl", "held_out.jsonl", "lessons.jsonl"
TREES_A_BATCH = 1024  # the batch whose deviation can scale group advantages


def make_pairs(run: Run, number: int) -> None:
    if run.get(number, "pairs"):
        return
    config, dropped = run.config, Counter[str]()
    inputs = [run.require(number, "search") if config.searches else run.require(0, "prepare")]
    if config.searches:
        bundles = from_trees(run.trees(number), config, number, dropped)
    elif config.train.data:
        bundles = from_sources(run, config.train.data, config.train.objective in PAIR_OBJECTIVES, dropped)
    else:
        bundles = (given.encode_solution(problem, run.prompter, dropped) for problem in problems_of(run, number))

    counts = dict.fromkeys(("problems", "problems_with_examples", "pairs", "traces", "held_out", "tokens"), 0)
    share = config.train.held_out if config.train.objective == "reward" else 0
    with run.draft(number, "pairs", inputs) as draft:
        with (draft.output / EXAMPLES).open("wb") as examples, (draft.output / HELD_OUT).open("wb") as held_out:
            for bundle in bundles:
                counts["problems"] += 1
                if not bundle.size:
                    continue
                counts["problems_with_examples"] += 1
                if config.train.tokens and counts["tokens"] >= config.train.tokens:
                    dropped["over_budget"] += bundle.size
                    continue
                counts["tokens"] += cost(bundle) - len(bundle.prompt)
                # By the prompt alone, so that a problem is on the same side in every round.
                held = derive_seed(config.data.seed, str(bundle.prompt)) % 10_000 < share * 10_000
                counts["held_out" if held else "pairs"] += len(bundle.pairs)
                counts["traces"] += len(bundle.traces)
                (held_out if held else examples).write(records.dump(bundle) + b"\n")
        if config.train.data and not counts["pairs"] + counts["traces"]:
            raise UserError(f"train.data gave nothing to train on: {dict(dropped)}")
        if config.train.ptx_data:
            lessons = from_sources(run, config.train.ptx_data, False, dropped)
            records.write_lines(draft.output / LESSONS, (bundle for bundle in lessons if bundle.size))
        summary: dict[str, Any] = counts | {"dropped": dict(sorted((+dropped).items()))}
        if config.searches and (kept := counts["traces"] or counts["pairs"]):
            summary["tokens_per_example"] = inputs[0].summary["sampled_tokens"] / kept
        draft.commit(summary)
    noun = "pairs" if config.train.objective in PAIR_OBJECTIVES else "traces"
    reasons = ", ".join(f"{count} {reason.replace('_', ' ')}" for reason, count in summary["dropped"].items())
    log.info("Round %d: kept %d %s%s", number, counts[noun], noun, reasons and f"; dropped {reasons}")


def from_trees(trees: Iterable[Tree], config: Config, number: int, dropped: Counter[str]) -> Iterator[Bundle]:
    remaining = iter(trees)
    if config.train.objective not in PAIR_OBJECTIVES:
        while batch := list(islice(remaining, TREES_A_BATCH)):
            bundles, left_out = weigh_traces(batch, config.train)
            dropped.update(left_out)
            yield from bundles
    for tree in remaining:
        kept, reasons = select_pairs(tree, config.pairs, config.prompt.max_tokens, derive_seed(config.seed, number))
        dropped.update(dict(reasons.items()))
        yield Bundle(tree.problem, tree.prompt, [preference.as_pair(tree) for preference in kept])


def from_sources(run: Run, wanted: Sequence[Source], pairs: bool, dropped: Counter[str]) -> Iterator[Bundle]:
    for source in sources.expand(wanted):
        found = find_run(source.source)
        if not found and run.config.train.objective == "value" and source not in run.config.train.ptx_data:
            raise UserError(
                f"a value model learns from trees, so train.data must name runs, and {source.source} is none"
            )
        bundles = _of_another_run(run, *found, pairs) if found else _encoded(run, source, pairs, dropped)
        if source.count or source.proportion:
            usable = [bundle for bundle in bundles if bundle.size]
            chosen = take(
                usable, source, lambda bundle: derive_seed(run.config.data.seed, records.dump(bundle).decode())
            )
            bundles = (bundle for _, bundle in chosen)
        yield from bundles


def _encoded(run: Run, source: Source, pairs: bool, dropped: Counter[str]) -> Iterator[Bundle]:
    if source.source in GENERATORS:
        if pairs:
            raise UserError(f"{source.source} makes problems, not pairs; give it as data.train")
        yield from (
            given.encode_solution(p, run.prompter, dropped) for p in sources.problems(source, seed=run.config.data.seed)
        )
        return
    for row in sources.rows(source):
        try:
            if pairs:
                yield from given.encode_pairs(given.read_pairs(row, source), run.prompter, dropped)
            else:
                yield given.encode_instruction(row, source, run.prompter, dropped)
        except SkippedRow as reason:
            dropped[str(reason)] += 1


def _of_another_run(run: Run, other: RunRecord, number: int | None, pairs: bool) -> Iterator[Bundle]:
    """Its trees, seen through this run's settings."""
    if models.load_tokenizer(other.starting_model()).get_vocab() != run.prompter.tokenizer.get_vocab():
        raise UserError(f"{other.address} has another tokenizer; export its pairs as text, and train on that file")
    config = (
        run.config
        if pairs or run.config.train.objective == "value"
        else run.config.model_copy(update={"train": run.config.train.model_copy(update={"objective": "sft"})})
    )
    searched = [m.round for m in other.manifests.values() if m.stage == "search" and number in (None, m.round)]
    for each in searched:
        yield from from_trees(other.trees(each), config, each, Counter())
