"""Pairs: turn the round's trees, or given data, into the examples that the trainer reads."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from infra import models
from infra.data import sources
from infra.run import Run
from infra.runs.manifest import EXAMPLES, HELD_OUT, PTX_EXAMPLES
from infra.runs.record import RunRecord, find_run
from mcts_core import records
from mcts_core.config import Source
from mcts_core.errors import UnwritableError, UserError
from mcts_core.learning import given
from mcts_core.learning.examples import ExampleGroup
from mcts_core.learning.gate import Gate
from mcts_core.learning.preferences import read_pairs, with_or_without_prompts
from mcts_core.learning.scale import Scale
from mcts_core.learning.traces import from_trees
from mcts_core.modelling.packing import cost
from mcts_core.problems.generators import GENERATORS
from mcts_core.problems.selection import take
from mcts_core.problems.types import SkippedRow
from mcts_core.seeds import derive_seed

log = logging.getLogger("mcts_dpo")


def make_pairs(run: Run, number: int) -> None:
    """Write and commit the examples that the round `number` trains on, unless that is done."""
    if run.record.get(number, "pairs"):
        return
    config, objective, dropped = run.config, run.config.train.definition, Counter[str]()
    check_given_files(run)
    inputs = [run.record.require(number, "search")] if config.searches else run.plan(number).data_inputs()
    groups = _examples(run, number, dropped)

    counts = dict.fromkeys(("problems", "problems_with_examples", "pairs", "traces", "held_out", "tokens"), 0)
    share = config.train.held_out if objective.head == "reward" else 0
    with run.writer.draft(number, "pairs", inputs) as draft:
        with (draft.output / EXAMPLES).open("wb") as examples, (draft.output / HELD_OUT).open("wb") as held_out:
            for group in groups:
                counts["problems"] += 1
                if not group.size:
                    continue
                counts["problems_with_examples"] += 1
                if config.train.tokens and counts["tokens"] >= config.train.tokens:
                    dropped["over_budget"] += group.size
                    continue
                counts["tokens"] += cost(group) - len(group.prompt)
                # By the prompt alone, so that a problem is on the same side in every round.
                held = derive_seed(config.data.seed, str(group.prompt)) % 10_000 < share * 10_000
                counts["held_out" if held else "pairs"] += len(group.pairs)
                counts["traces"] += len(group.traces)
                (held_out if held else examples).write(records.dump(group) + b"\n")
        if config.train.data and not counts["pairs"] + counts["traces"]:
            raise UserError(f"train.data gave nothing to train on: {dict(dropped)}")
        if config.train.ptx_data:
            ptx = from_sources(run, config.train.ptx_data, False, dropped)
            records.write_lines(draft.output / PTX_EXAMPLES, (group for group in ptx if group.size))
        summary: dict[str, Any] = counts | {"dropped": dict(sorted((+dropped).items()))}
        if config.searches and (kept := counts["traces"] or counts["pairs"]):
            summary["tokens_per_example"] = inputs[0].summary["sampled_tokens"] / kept
        run.writer.commit(draft, summary, {"sources": sources.checksums([*config.train.data, *config.train.ptx_data])})
    noun = "pairs" if objective.on_pairs else "traces"
    reasons = ", ".join(f"{count} {reason.replace('_', ' ')}" for reason, count in summary["dropped"].items())
    log.info("Round %d: kept %d %s%s", number, counts[noun], noun, reasons and f"; dropped {reasons}")


def _examples(run: Run, number: int, dropped: Counter[str]) -> Iterator[ExampleGroup]:
    """The round's examples, a problem at a time: from its trees, from given data, or from worked solutions."""
    config, record = run.config, run.record
    if config.searches:
        trees, scales = record.trees(number), record.task_scales(number)
        if not run.own_tasks:
            return from_trees(trees, config, number, dropped, Scale.of(record.reward_range(number)))
        # Every task's rewards run from 0 to 1, so that none outweighs another by its scale.
        alike = (scales.get(tree.task, Scale()).rescaled(tree) for tree in trees)
        return from_trees(alike, config, number, dropped, Scale(0, 1))
    if config.train.data:
        return from_sources(run, config.train.data, config.train.definition.on_pairs, dropped)
    return (run.task(problem.origin).solution(problem, dropped) for problem in run.plan(number).problems())


def check_given_files(run: Run) -> None:
    """Raise `UserError` if a file of given data has changed. It is read in every round, so an edit would go unseen."""
    first = run.record.header["fork"]["round"] if "fork" in run.record.header else 0
    in_use = tuple(source.source for source in [*run.config.train.data, *run.config.train.ptx_data])
    for manifest in run.record.manifests.values():
        if manifest.stage != "pairs" or manifest.round < first:
            continue
        read = {name: sha for name, sha in manifest.details.get("sources", {}).items() if name.startswith(in_use)}
        edited = sources.edited(read)
        if edited:
            raise UserError(
                f"{edited[0]} has changed since {run.record.address} first trained on it; restore it, or go on with "
                f"the new file in a fork: mcts-dpo fork {run.record.address}@{manifest.round} --out NEW"
            )


def from_sources(run: Run, wanted: Sequence[Source], pairs: bool, dropped: Counter[str]) -> Iterator[ExampleGroup]:
    """Examples from given files or other runs, without held-out problems. `dropped` counts what is left out."""
    gate = Gate(run.record.held_out(), run.prompter, run.config.data.near_match)
    for source in sources.expand(wanted):
        found = find_run(source.source)
        own_view = source not in run.config.train.ptx_data and not run.config.train.definition.imitates
        if not (found or pairs) and own_view:
            raise UserError(
                f"this objective learns from trees, so train.data must name runs, and {source.source} is none"
            )
        groups = _of_another_run(run, *found, pairs or own_view) if found else _encoded(run, source, pairs, dropped)
        groups = gate.admitted(groups, dropped)
        if source.count or source.proportion:
            usable = [group for group in groups if group.size]
            chosen = take(usable, source, lambda group: derive_seed(run.config.data.seed, records.dump(group).decode()))
            groups = (group for _, group in chosen)
        yield from groups


def _encoded(run: Run, source: Source, pairs: bool, dropped: Counter[str]) -> Iterator[ExampleGroup]:
    """The examples of one file or generator, as token ids: preference pairs, or else supervised traces."""
    if source.source in GENERATORS:
        if pairs:
            raise UserError(f"{source.source} makes problems, not pairs; give it as data.train")
        yield from (
            given.encode_solution(p, run.prompter, dropped) for p in sources.problems(source, seed=run.config.data.seed)
        )
        return
    rows, environment = sources.rows(source, seed=run.config.data.seed), run.bench.environment
    own = environment and source in run.config.train.data and run.bench.wait(environment.toolsets()).get("")
    for row in with_or_without_prompts(rows) if pairs else rows:
        try:
            if pairs:
                yield from given.encode_pairs(
                    read_pairs(row, source), run.prompter, dropped, own.schemas if own else ()
                )
            else:
                yield given.encode_instruction(row, source, run.prompter, dropped, own.schemas if own else ())
        except (SkippedRow, UnwritableError) as reason:
            dropped[str(reason)] += 1


def _of_another_run(run: Run, other: RunRecord, number: int | None, own_view: bool) -> Iterator[ExampleGroup]:
    """Another run's trees as examples: this run's objective's with `own_view`, or else their best answers."""
    if models.load_tokenizer(other.starting_model()).get_vocab() != run.prompter.tokenizer.get_vocab():
        raise UserError(f"{other.address} has another tokenizer; export its pairs as text, and train on that file")
    imitating = run.config.train.model_copy(update={"objective": "sft"})
    config = run.config if own_view else run.config.model_copy(update={"train": imitating})
    searched = [m.round for m in other.manifests.values() if m.stage == "search" and number in (None, m.round)]
    for each in searched:
        yield from from_trees(other.trees(each), config, each, Counter(), Scale.of(other.reward_range(each)))
