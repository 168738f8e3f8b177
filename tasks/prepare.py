"""Prepare: pin the model, and freeze disjoint train, validation and test sets."""

import functools
import json
import logging
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, compress, filterfalse, islice
from pathlib import Path
from typing import Any

from infra import models
from infra.data import sources
from infra.data.files import files_at
from infra.machine.allocator import collector_paused
from infra.run import Run
from infra.runs.manifest import Details
from infra.runs.model_card import write_card_and_licence
from infra.runs.own_settings import own_tasks
from infra.runs.record import RunRecord, find_run, open_round
from infra.runs.resolving import model_of
from infra.runs.training_set import write_keys
from infra.store.files import describe
from mcts_core import records
from mcts_core.config import TINY_MODEL, Config, DataConfig, Source
from mcts_core.config.data import Kind
from mcts_core.errors import UserError
from mcts_core.evaluation.promotion import MIN_GUARD_PROBLEMS
from mcts_core.learning.gate import Gate
from mcts_core.problems.catalogue import Use
from mcts_core.problems.situations import situated, with_prompts_together
from mcts_core.problems.splits import GUARD, TEST, TRAIN, VALIDATION, Loaded, make_splits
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
        data = DataConfig() if config.data.frozen else config.data
        listed = _list_files(data.sources)  # before they are read, so that no row that is appended meanwhile is missed
        train, validation = load(config, data.train, "train"), load(config, data.validation, "validation")
        test, guard = load(config, data.test, "test"), load(config, data.guard, "test")
        if len({entry.name for entry in test}) < len(test):
            raise UserError(f"two test sources have one name, in {[each.name for each in test]}; give each a `name`")
        tell_tasks_apart(config, train, [*validation, *test, *guard])
        run.model_being_prepared, details = _pin_model(config, draft.output / "model")
        folder = draft.output / "data"
        try:
            if config.data.frozen:
                card = _copy_frozen_for(run, folder)
            else:
                fits = fitting(run, (problem for entry in train for problem in entry.problems))
                shown = [Problem(question=each.question) for task in config.tasks for each in task.prompt.examples]
                sets, card = make_splits(train, validation, test, config.data, fits, shown, guard)
                if guard:
                    _check_guard_set(sets.get(GUARD, ()))
                check_problems(run, sets)
                _write_sets(sets, card, folder)
                write_keys(draft.output, sets.get(TRAIN, ()))
                details["conflicts"] = card.pop("conflicts")
            _check_sets(run, folder, card["sets"])
        finally:
            run.model_being_prepared = None
        run.writer.commit(draft, seal_card(card, folder), details | listed)
    log.info("Prepared %s", ", ".join(f"{size} {name}" for name, size in card["sets"].items()) or "the model")
    for source in card["sources"]:
        if removed := {why: count for why, count in source["removed"].items() if not why.startswith("set aside")}:
            log.info("  left out of %s: %s", source["name"], "; ".join(f"{n}, {why}" for why, n in removed.items()))
    for name, size in ((VALIDATION, config.data.validation_size), (TEST, config.data.test_size)):
        if size and TRAIN in card["sets"] and name not in card["sets"]:
            log.warning("There is no %s set, so no %s accuracy; add problems, or set data.%s", name, name, name)


def _check_guard_set(problems: Sequence[Problem]) -> None:
    """Raise `UserError` for a guard set that is too small to tell forgetting from chance."""
    if len(problems) < MIN_GUARD_PROBLEMS:
        raise UserError(
            f"data.guard needs at least {MIN_GUARD_PROBLEMS} problems to show that a round has forgotten them, and has "
            f"{len(problems)} that are distinct, fit the prompt and are in no test set"
        )


def _write_sets(sets: Mapping[str, Sequence[Problem]], card: dict[str, Any], folder: Path) -> None:
    """Write each set to its file, and add their sizes and kinds of problem to the data card."""
    for name, problems in sets.items():
        records.write_lines(folder / f"{name}.jsonl", problems)
    card["sets"] = {name: len(problems) for name, problems in sets.items()}
    card["kinds"] = {name: dict(Counter(problem.kind for problem in problems)) for name, problems in sets.items()}


def _list_files(given: Sequence[Source]) -> Details:
    """The checksums, sizes and places of the sources' files, by which a later intake finds what has changed."""
    details = Details(sources={}, sizes={}, places={})
    for source in given:
        place = sources.place_of(source)
        if not place:
            continue
        details["places"][source.source] = place
        with suppress(FileNotFoundError):  # reading it will say so
            for file in files_at(source.source, place):
                details["sources"][file.name] = file.checksum
                details["sizes"][file.name] = file.size
    return details


def load(config: Config, given: Sequence[Source], use: Use) -> list[Loaded]:
    """Read all problems of these sources, each as its own settings ask."""
    loaded = []
    for source in sources.expand(given):
        skipped: Counter[str] = Counter()
        problems = sources.problems(source, use, config.data.seed, skipped, config.for_source(source).row_reader)
        loaded.append(Loaded(source, sources.source_name(source), list(problems), skipped))
    return loaded


def tell_tasks_apart(config: Config, train: Sequence[Loaded], held_out: Sequence[Loaded]) -> None:
    """Give rows with one prompt different keys, where a user's code reads more of a row than the model is shown."""
    columns = config.data.task_columns
    if columns is not None and not config.in_any_task("keeps_rows"):
        raise UserError("data.task_columns is for rows that your own reward, environment or agent reads")

    def is_concerned(entry: Loaded) -> bool:
        own = config.for_source(entry.source)
        return own.keeps_rows if columns is not None else own.environment.reads_rows

    train = list(filter(is_concerned, train))
    entries = [*train, *filter(is_concerned, held_out)]
    for entry, problems in zip(entries, situated([e.problems for e in entries], columns, len(train)), strict=True):
        entry.problems = problems
    if columns is None:
        for entry, problems in zip(train, with_prompts_together([e.problems for e in train]), strict=True):
            entry.problems = problems


def fitting(run: Run, expected: Iterable[Problem]) -> Callable[[Problem], bool]:
    """A test of whether a problem's prompt, as its task writes it, leaves room to respond."""
    by_task = defaultdict[str, list[Problem]](list)
    for problem in expected:
        by_task[run.task(problem.origin).name].append(problem)
    checks = {task.name: length_check(task.prompter, by_task[task.name]) for task in run.tasks}
    return lambda problem: checks[run.task(problem.origin).name](problem)


def _check_sets(run: Run, folder: Path, names: Collection[str]) -> None:
    """Raise `UserError` for whatever in the frozen sets is sure to fail later, or to mislead."""
    config = run.config
    if config.rounds and not config.train.data and TRAIN not in names:
        raise UserError("there is nothing to learn from; set data.train, or train.data for given examples")
    readers = {name: functools.partial(records.read_lines, Problem, folder / f"{name}.jsonl") for name in names}
    for task in run.tasks:
        if task.config.environment.has_tools:
            _ = task.prompter.tool_format  # which refuses a template whose calls cannot be read
        # A prompt that shows a held-out problem with its solution would give the answer away.
        asked = [example.question for example in task.config.prompt.examples]
        for name in set(names) - {TRAIN} if asked else ():
            gate = Gate(list(readers[name]()), task.prompter, config.data.near_match)
            for question in compress(asked, gate.holds_out(asked)):
                raise UserError(f"the example `{question:.60}` in prompt.examples is in the {name} set; take another")


def check_problems(run: Run, sets: Mapping[str, Sequence[Problem]]) -> None:
    """Raise `UserError` for a problem that its task cannot grade, or that the run's method cannot learn from."""
    pools = run.config.flow.pools
    # Where stages run on pools, this machine may lack what a reward imports.
    has_graders = not (pools.prepare or (pools.search and pools.evaluate))
    for task in run.tasks:
        own = {name: [p for p in problems if run.task(p.origin) is task] for name, problems in sets.items()}
        if task.config.grading.function and has_graders:
            task.bench.grader.check(chain.from_iterable(own.values()), bool(task.config.environment.factory))
        kinds = {name: {problem.kind for problem in problems} for name, problems in own.items()}
        check_kinds(task.config, kinds, task.bench.sandbox.check)


def _copy_frozen_for(run: Run, folder: Path) -> dict[str, Any]:
    """Copy the sets of `data.frozen`, check them, and return their card. Their tasks must be this run's too."""
    frozen = RunRecord.existing(run.config.data.frozen or "")
    for name, source in own_tasks(frozen, frozen.config).items():
        if name not in run.own_tasks or run.own_tasks[name].own_settings != source.own_settings:
            raise UserError(f"in {frozen.address}, {name} has settings of its own; list that source in data.train too")
    card = copy_frozen(frozen, folder)
    check_problems(run, {name: list(records.read_lines(Problem, folder / f"{name}.jsonl")) for name in card["sets"]})
    return card


def _pin_model(config: Config, own_folder: Path) -> tuple[Path, Details]:
    """The model's folder, and an address that will mean the same weights on any machine and on any day."""
    if config.model == TINY_MODEL:
        models.build_tiny_model(own_folder, config.tiny, config.seed)
        return own_folder, {}
    if config.model.startswith("s3://") or find_run(config.model):
        record, number = open_round(config.model)
        # Copied, because that run may one day remove the round.
        shutil.copytree(model_of(record, number), own_folder, copy_function=shutil.copyfile)
        write_card_and_licence(record, number, own_folder, is_adapter=False)
        return own_folder, {}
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


def check_kinds(config: Config, kinds: Mapping[str, Collection[str]], check_sandbox: Callable[[], None]) -> None:
    """Raise `UserError` if the config cannot grade, or learn from, these kinds of problem in each set."""
    open_ended = config.searches and "open" in kinds.get(TRAIN, {}) and not config.train.teacher_model
    if open_ended and (config.search.judge.definition.needs_answer or config.search.judge.definition.on_open_prompts):
        raise UserError("open-ended prompts have no answer to check; set search.judge.kind to graded or reward_model")
    if open_ended and config.train.definition.needs_right_answers:
        raise UserError(
            f"open-ended prompts have no right answers for train.objective={config.train.objective} to imitate; set "
            "train.objective to dpo or grpo"
        )
    if not config.grading.function and any({"code", "program"} & {*found} for found in kinds.values()):
        check_sandbox()
