"""Prepare: pin the model, and freeze disjoint train, validation and test sets."""

import functools
import json
import logging
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress, filterfalse, islice
from pathlib import Path
from typing import Any

from infra import models
from infra.data import sources
from infra.machine.allocator import collector_paused
from infra.run import Run
from infra.runs.manifest import Details
from infra.runs.record import RunRecord, find_run, open_round
from infra.runs.resolving import model_of
from infra.store.files import describe
from mcts_core import records
from mcts_core.config import TINY_MODEL, Config, Source
from mcts_core.config.data import Kind
from mcts_core.errors import UserError
from mcts_core.learning.gate import Gate
from mcts_core.problems.catalogue import Use
from mcts_core.problems.situations import situated, with_prompts_together
from mcts_core.problems.splits import TEST, TRAIN, VALIDATION, Loaded, make_splits
from mcts_core.problems.types import LETTERS, Problem, Question
from mcts_core.seeds import fingerprint
from mcts_core.text.prompts import Prompter

log = logging.getLogger("mcts_dpo")
MIN_RESPONSE_TOKENS = 16
TOKENISED_TOGETHER = 1024


def prepare(run: Run) -> None:
    """Read the run's problems, split and check them, and commit them as its frozen sets, unless that is done."""
    if run.record.get(0, "prepare"):
        return
    config = run.config
    with run.writer.draft(0, "prepare") as draft, collector_paused():
        # Data is read first, so that a mistake in it is found before any model is downloaded.
        uses: dict[Use, list[Source]] = {
            "train": config.data.train,
            "validation": config.data.validation,
            "test": config.data.test,
        }
        loaded = {
            use: load([] if config.data.frozen else given, use, config.data.seed, config.keeps_rows)
            for use, given in uses.items()
        }
        _tell_tasks_apart(config, loaded)
        folder, details = _pin_model(config, draft.output / "model")
        prompter = models.load_prompter(folder, config.prompt)
        if config.environment.is_set:
            _ = prompter.tool_format  # which refuses a template whose calls cannot be read
        if config.data.frozen:
            card = copy_frozen(RunRecord.existing(config.data.frozen), draft.output / "data")
        else:
            fits = length_check(prompter, (p for entry in loaded["train"] for p in entry.problems))
            shown = [Problem(question=example.question) for example in config.prompt.examples]
            sets, card = make_splits(loaded["train"], loaded["validation"], loaded["test"], config.data, fits, shown)
            for name, problems in sets.items():
                records.write_lines(draft.output / "data" / f"{name}.jsonl", problems)
            card |= {"sets": {name: len(problems) for name, problems in sets.items()}}
            card["kinds"] = {
                name: dict(Counter(problem.kind for problem in problems)) for name, problems in sets.items()
            }
        _check_examples(config, prompter, draft.output / "data", card["sets"])
        _check_rewards(run, draft.output / "data", card["sets"])
        check_kinds(config, card["kinds"], run.bench.sandbox.check)
        run.writer.commit(
            draft, seal_card(card, draft.output / "data"), details | {"sources": source_checksums(config)}
        )
    log.info("Prepared %s", ", ".join(f"{size} {name}" for name, size in card["sets"].items()) or "the model")
    for source in card["sources"]:
        if removed := {why: count for why, count in source["removed"].items() if not why.startswith("set aside")}:
            log.info("  left out of %s: %s", source["name"], "; ".join(f"{n}, {why}" for why, n in removed.items()))
    for name, size in ((VALIDATION, config.data.validation_size), (TEST, config.data.test_size)):
        if size and TRAIN in card["sets"] and name not in card["sets"]:
            log.warning("There is no %s set, so no %s accuracy; add problems, or set data.%s", name, name, name)


def _tell_tasks_apart(config: Config, loaded: Mapping[Use, Sequence[Loaded]]) -> None:
    """Where the user's code reads more of a row than the model is shown, rows with one prompt can be several tasks."""
    columns = config.data.task_columns
    if columns is not None and not config.keeps_rows:
        raise UserError("data.task_columns is for rows that your own grading.function or environment.factory reads")
    if columns is None and not config.environment.factory:
        return
    entries = [*loaded["train"], *loaded["validation"], *loaded["test"]]
    told_apart = situated([entry.problems for entry in entries], columns, len(loaded["train"]))
    for entry, problems in zip(entries, told_apart, strict=True):
        entry.problems = problems
    if columns is None:
        grouped = with_prompts_together([entry.problems for entry in loaded["train"]])
        for entry, problems in zip(loaded["train"], grouped, strict=True):
            entry.problems = problems


def _check_rewards(run: Run, folder: Path, sets: Iterable[str]) -> None:
    """Raise `UserError` for a problem that cannot fill a parameter of the reward, before any is searched."""
    config, pools = run.config, run.config.flow.pools
    # Where stages run on pools, this machine may lack what the reward imports.
    if config.grading.function and not (pools.prepare or (pools.search and pools.evaluate)):
        problems = (problem for name in sets for problem in records.read_lines(Problem, folder / f"{name}.jsonl"))
        run.bench.grader.check(problems, bool(config.environment.factory))


def _check_examples(config: Config, prompter: Prompter, folder: Path, sets: Iterable[str]) -> None:
    """A prompt that shows a held-out problem with its solution would give the answer away."""
    asked = [example.question for example in config.prompt.examples]
    for name in set(sets) - {TRAIN} if asked else ():
        gate = Gate(list(records.read_lines(Problem, folder / f"{name}.jsonl")), prompter, config.data.near_match)
        for question in compress(asked, gate.holds_out(asked)):
            raise UserError(f"the example `{question:.60}` in prompt.examples is in the {name} set; take another")


def load(given: Sequence[Source], use: Use, seed: int, own_grader: bool = False) -> list[Loaded]:
    loaded = []
    for source in sources.expand(given):
        skipped: Counter[str] = Counter()
        loaded.append(
            Loaded(
                source,
                sources.source_name(source),
                list(sources.problems(source, use, seed, skipped, own_grader)),
                skipped,
            )
        )
    names = [entry.name for entry in loaded]
    if use == "test" and len(set(names)) < len(names):
        raise UserError(f"two test sources have one name, in {names}; give each a `name`")
    return loaded


def _pin_model(config: Config, own_folder: Path) -> tuple[Path, Details]:
    """The model's folder, and an address that will mean the same weights on any machine and on any day."""
    if config.model == TINY_MODEL:
        models.build_tiny_model(own_folder, config.tiny, config.seed)
        return own_folder, {}
    if config.model.startswith("s3://") or find_run(config.model):
        record, number = open_round(config.model)
        # Copied, because that run may one day remove the round.
        return Path(shutil.copytree(model_of(record, number), own_folder, copy_function=shutil.copyfile)), {}
    if folder := models.local_model(config.model):
        return folder, {"model": str(folder), "weights": models.weights_fingerprint(folder)}
    folder = models.find_model(config.model)
    return folder, {"model": config.model, "revision": folder.name}


def length_check(prompter: Prompter, expected: Iterable[Problem] = ()) -> Callable[[Problem], bool]:
    """Whether a problem's prompt leaves room to respond. The `expected` ones are tokenised now, in batches."""
    limit = prompter.config.max_tokens - min(MIN_RESPONSE_TOKENS, prompter.config.response_tokens)

    @functools.cache
    def frame(kind: Kind) -> int:
        return len(prompter.prompt(Question("", kind, "?", ("?",) * len(LETTERS))))

    def surely_fits(problem: Problem) -> bool:
        """No text has more tokens than bytes, which settles most problems without the tokenizer."""
        text = "".join((problem.question, *problem.choices, problem.instruction or ""))
        return not (problem.earlier or problem.tools) and frame(problem.kind) + len(text.encode()) <= limit

    # By identity, which costs no copy of the text. Holding each problem keeps its identity from passing to another.
    measured: dict[int, tuple[Problem, bool]] = {}
    doubtful = filterfalse(surely_fits, expected)
    while batch := list(islice(doubtful, TOKENISED_TOGETHER)):
        prompts = prompter.prompts([problem.without_labels() for problem in batch])
        measured |= {id(p): (p, len(prompt) <= limit) for p, prompt in zip(batch, prompts, strict=True)}

    def fits(problem: Problem) -> bool:
        if found := measured.get(id(problem)):
            return found[1]
        return surely_fits(problem) or len(prompter.prompt(problem.without_labels())) <= limit

    return fits


def copy_frozen(frozen: RunRecord, folder: Path) -> dict[str, Any]:
    data = frozen.fetch(frozen.require(0, "prepare"), "data")
    shutil.copytree(data, folder)
    card: dict[str, Any] = json.loads((data / "card.json").read_text())
    return card


def seal_card(card: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Write the data card beside the sets, with their fingerprint, and return the stage's summary."""
    folder.mkdir(exist_ok=True)
    card["checksums"] = {file.stem: describe(file).sha256 for file in sorted(folder.glob("*.jsonl"))}
    card["fingerprint"] = fingerprint(card["checksums"])
    (folder / "card.json").write_text(json.dumps(card, indent=1, ensure_ascii=False))
    return {name: card[name] for name in ("sets", "kinds", "fingerprint")}


def check_kinds(config: Config, kinds: dict[str, dict[str, int]], check_sandbox: Callable[[], None]) -> None:
    if config.rounds and not config.train.data and TRAIN not in kinds:
        raise UserError("there is nothing to learn from; set data.train, or train.data for given examples")
    open_ended = config.searches and "open" in kinds.get(TRAIN, {}) and not config.train.teacher_model
    if open_ended and (config.search.judge.definition.needs_answer or config.search.judge.definition.on_open_prompts):
        raise UserError("open-ended prompts have no answer to check; set search.judge.kind to graded or reward_model")
    if open_ended and config.train.definition.needs_right_answers:
        raise UserError(
            f"open-ended prompts have no right answers for train.objective={config.train.objective} to imitate; set "
            "train.objective to dpo or grpo"
        )
    if not config.grading.function and any({"code", "program"} & found.keys() for found in kinds.values()):
        check_sandbox()


def source_checksums(config: Config) -> dict[str, str]:
    """The checksums of the local data files that are still there.

    A run needs only its frozen copy of them, but a file that has changed is refused.
    """
    given = [] if config.data.frozen else [*config.data.train, *config.data.validation, *config.data.test]
    return sources.checksums(given)
