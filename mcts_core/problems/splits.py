"""From the problems of each source to disjoint train, validation and test sets, with an account of every row."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from mcts_core.config import DataConfig, Source
from mcts_core.errors import UserError
from mcts_core.problems.overlap import NEARLY, HeldOut
from mcts_core.problems.selection import in_seeded_order, merge_duplicates, set_aside, take_problems
from mcts_core.problems.situations import ask_for_columns, refuse_doubts
from mcts_core.problems.types import Problem

TRAIN, VALIDATION, TEST = "train", "validation", "test"
MAX_LISTED_OVERLAPS = 100
MOST_LEFT_OUT = 0.2  # the share of an environment's rows that may be left out on their prompts' likeness alone


@dataclass(slots=True)
class Loaded:
    """One source's problems. `removed` counts its rows that are not among them, by reason."""

    source: Source
    name: str
    problems: list[Problem]
    removed: Counter[str] = field(default_factory=Counter)


def make_splits(
    train: Sequence[Loaded],
    validation: Sequence[Loaded],
    test: Sequence[Loaded],
    config: DataConfig,
    fits: Callable[[Problem], bool],
    shown: Sequence[Problem] = (),
) -> tuple[dict[str, list[Problem]], dict[str, Any]]:
    """The sets by name, and the data card. The first test set is `test`; further ones are `test-NAME`.

    Nothing like the examples that a prompt has `shown` is set aside.
    """
    card: dict[str, Any] = {"sources": [], "overlaps": []}
    for use, sources in ((TRAIN, train), (VALIDATION, validation), (TEST, test)):
        for loaded in sources:
            rows = len(loaded.problems) + loaded.removed.total()
            card["sources"].append({"use": use, "name": loaded.name, "source": loaded.source.source, "rows": rows})
            loaded.problems = merge_duplicates(loaded.problems, loaded.removed)

    def index(problems: Sequence[Problem]) -> HeldOut:
        return HeldOut(problems, config.near_match, trusts_situations=bool(config.task_columns))

    def keep(loaded: Loaded, against: HeldOut, seen: set[str]) -> list[Problem]:
        kept = []
        for problem, match in zip(loaded.problems, against.matches(loaded.problems), strict=True):
            if (key := problem.key) in seen:
                loaded.removed["duplicate"] += 1
            elif match:
                loaded.removed[match[0]] += 1
                if len(card["overlaps"]) < MAX_LISTED_OVERLAPS:
                    card["overlaps"].append({"removed": problem.id, "because": match[0], "held_out": match[1].id})
            elif not fits(problem):
                loaded.removed["too long for prompt.max_tokens"] += 1
            else:
                kept.append(problem)
                seen.add(key)
        return kept

    def select(loaded: Loaded, problems: list[Problem]) -> list[Problem]:
        source = loaded.source
        return take_problems(problems, source, config.seed) if source.count or source.proportion else problems

    # Held-out problems that are too long stay in their sets and count as wrong, so that scores remain comparable.
    sets: dict[str, list[Problem]] = defaultdict(list)
    for place, loaded in enumerate(test):
        sets[f"{TEST}-{loaded.name}" if place else TEST] += select(loaded, loaded.problems)
    held = [problem for loaded in test for problem in loaded.problems]
    tests, seen = index(held), set[str]()
    for loaded in validation:
        sets[VALIDATION] += select(loaded, keep(loaded, tests, seen))

    pool = [problem for loaded in train for problem in loaded.problems] if not (test and validation) else []
    pool = [problem for problem in merge_duplicates(pool, Counter()) if problem.key not in seen]
    pool = index(shown).apart(pool) if shown else pool
    if not test:
        drawn, pool = set_aside(pool, config.test_size, config.seed, TEST)
        held = sets[TEST] = index(sets.get(VALIDATION, [])).apart(drawn)
        tests = index(held)
    if not validation:
        drawn, _ = set_aside(pool, config.validation_size, config.seed, VALIDATION)
        sets[VALIDATION] = tests.apart(drawn)
    aside = {p.key for name, given in ((TEST, test), (VALIDATION, validation)) if not given for p in sets[name]}

    held_out, seen = index(held + sets[VALIDATION]), set()
    for loaded in train:
        remaining = [problem for problem in loaded.problems if problem.key not in aside]
        loaded.removed["set aside for validation and test"] += len(loaded.problems) - len(remaining)
        loaded.problems = remaining
        sets[TRAIN] += select(loaded, keep(loaded, held_out, seen))
    if config.task_columns is None and any(loaded.problems and loaded.problems[0].situation for loaded in train):
        _refuse_doubts(train, sets[TRAIN], held + sets[VALIDATION])
    if train and not sets[TRAIN]:
        raise UserError(f"no training problem is left: {dict(sum((loaded.removed for loaded in train), Counter()))}")

    for entry, loaded in zip(card["sources"], [*train, *validation, *test], strict=True):
        entry["removed"] = dict(+loaded.removed)
    card["too_long"] = {name: sum(not fits(p) for p in found) for name, found in sets.items() if name != TRAIN}
    return {name: in_seeded_order(problems, config.seed) for name, problems in sets.items() if problems}, card


def _refuse_doubts(sources: Sequence[Loaded], train: Sequence[Problem], held_out: Sequence[Problem]) -> None:
    """Raise `UserError` where the sets depend on which columns make a task, and the user has not said."""
    refuse_doubts(train, held_out)
    for loaded in sources:
        if loaded.removed[NEARLY] > MOST_LEFT_OUT * len(loaded.problems):
            doubt = f"{loaded.removed[NEARLY]} rows of {loaded.name} ask nearly the same as a held-out row"
            raise ask_for_columns(doubt, loaded.problems[0])
