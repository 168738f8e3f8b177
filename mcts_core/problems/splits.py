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

TRAIN, VALIDATION, TEST, GUARD = "train", "validation", "test", "guard"
MAX_LISTED_OVERLAPS = 100
MOST_LEFT_OUT = 0.2  # the share of an environment's rows that may be left out on their prompts' likeness alone


@dataclass(slots=True)
class Loaded:
    """One source's problems. `removed` counts its rows that are not among them, by reason."""

    source: Source
    name: str
    problems: list[Problem]
    removed: Counter[str] = field(default_factory=Counter)


class _Sieve:
    """Takes out of a source's problems those that repeat another, overlap a held-out one or are too long."""

    def __init__(self, config: DataConfig, fits: Callable[[Problem], bool]) -> None:
        self.config, self.fits = config, fits
        self.overlaps: list[dict[str, str]] = []
        """The first few problems that overlapped a held-out one, for the data card."""

    def index(self, problems: Sequence[Problem]) -> HeldOut:
        return HeldOut(problems, self.config.near_match, trusts_situations=bool(self.config.task_columns))

    def sift(self, sources: Sequence[Loaded], against: HeldOut, seen: set[str]) -> list[Problem]:
        """Each source's share of its problems that pass. Their keys are added to `seen`."""
        return [problem for each in sources for problem in self.share(each, self._passing(each, against, seen))]

    def share(self, loaded: Loaded, problems: list[Problem]) -> list[Problem]:
        """As many of the problems as their source's `count` or `proportion` asks for."""
        source = loaded.source
        return take_problems(problems, source, self.config.seed) if source.count or source.proportion else problems

    def _passing(self, loaded: Loaded, against: HeldOut, seen: set[str]) -> list[Problem]:
        kept = []
        for problem, match in zip(loaded.problems, against.matches(loaded.problems), strict=True):
            if problem.key in seen:
                loaded.removed["duplicate"] += 1
            elif match:
                loaded.removed[match[0]] += 1
                if len(self.overlaps) < MAX_LISTED_OVERLAPS:
                    self.overlaps.append({"removed": problem.id, "because": match[0], "held_out": match[1].id})
            elif not self.fits(problem):
                loaded.removed["too long for prompt.max_tokens"] += 1
            else:
                kept.append(problem)
                seen.add(problem.key)
        return kept

    def training(self, train: Sequence[Loaded], held_out: Sequence[Problem]) -> list[Problem]:
        """The training set that these sources give beside these held-out problems."""
        problems = self.sift(train, self.index(held_out), set())
        if self.config.task_columns is None and any(each.problems and each.problems[0].situation for each in train):
            _refuse_doubts(train, problems, held_out)
        return problems


def make_splits(
    train: Sequence[Loaded],
    validation: Sequence[Loaded],
    test: Sequence[Loaded],
    config: DataConfig,
    fits: Callable[[Problem], bool],
    shown: Sequence[Problem] = (),
    guard: Sequence[Loaded] = (),
) -> tuple[dict[str, list[Problem]], dict[str, Any]]:
    """The sets by name, and the data card. The first test set is `test`; further ones are `test-NAME`.

    Nothing like the examples that a prompt has `shown` is set aside.
    """
    sieve, conflicts = _Sieve(config, fits), list[str]()
    card: dict[str, Any] = {"sources": [], "overlaps": sieve.overlaps}
    for use, sources in ((TRAIN, train), (VALIDATION, validation), (TEST, test), (GUARD, guard)):
        for loaded in sources:
            rows = len(loaded.problems) + loaded.removed.total()
            card["sources"].append({"use": use, "name": loaded.name, "source": loaded.source.source, "rows": rows})
            loaded.problems = merge_duplicates(loaded.problems, loaded.removed, conflicts)

    # Test problems that are too long stay in their sets and count as wrong, so that scores remain comparable.
    sets: dict[str, list[Problem]] = defaultdict(list)
    for place, loaded in enumerate(test):
        sets[f"{TEST}-{loaded.name}" if place else TEST] += sieve.share(loaded, loaded.problems)
    held = [problem for loaded in test for problem in loaded.problems]
    tests, seen = sieve.index(held), set[str]()
    sets[VALIDATION] = sieve.sift(validation, tests, seen)
    sets[GUARD] = sieve.sift(guard, tests, set())  # it helps to choose a round, so it holds no test problem either
    guarded = [problem for loaded in guard for problem in loaded.problems]

    pool = [problem for loaded in train for problem in loaded.problems] if not (test and validation) else []
    pool = [problem for problem in merge_duplicates(pool, Counter()) if problem.key not in seen]
    pool = sieve.index([*shown, *guarded]).apart(pool) if shown or guarded else pool
    if not test:
        drawn, pool = set_aside(pool, config.test_size, config.seed, TEST)
        held = sets[TEST] = sieve.index(sets[VALIDATION]).apart(drawn)
        tests = sieve.index(held)
    if not validation:
        drawn, _ = set_aside(pool, config.validation_size, config.seed, VALIDATION)
        sets[VALIDATION] = tests.apart(drawn)
    aside = {p.key for name, given in ((TEST, test), (VALIDATION, validation)) if not given for p in sets[name]}

    for loaded in train:
        remaining = [problem for problem in loaded.problems if problem.key not in aside]
        loaded.removed["set aside for validation and test"] += len(loaded.problems) - len(remaining)
        loaded.problems = remaining
    sets[TRAIN] = sieve.training(train, held + sets[VALIDATION] + guarded)
    if train and not sets[TRAIN]:
        raise UserError(f"no training problem is left: {dict(sum((loaded.removed for loaded in train), Counter()))}")

    for entry, loaded in zip(card["sources"], [*train, *validation, *test, *guard], strict=True):
        entry["removed"] = dict(+loaded.removed)
    names = sorted((name for name in sets if sets[name]), key=lambda name: (name == TRAIN, not name.startswith(TEST)))
    card["too_long"] = {name: sum(not fits(p) for p in sets[name]) for name in names if name != TRAIN}
    card["conflicts"] = conflicts
    return {name: in_seeded_order(sets[name], config.seed) for name in names}, card


def sift_training(
    train: Sequence[Loaded], held_out: Sequence[Problem], config: DataConfig, fits: Callable[[Problem], bool]
) -> tuple[list[Problem], list[str]]:
    """The training problems of these sources once the held-out ones are fixed, and the keys that have two answers."""
    conflicts: list[str] = []
    for loaded in train:
        loaded.problems = merge_duplicates(loaded.problems, loaded.removed, conflicts)
    return in_seeded_order(_Sieve(config, fits).training(train, held_out), config.seed), conflicts


def _refuse_doubts(sources: Sequence[Loaded], train: Sequence[Problem], held_out: Sequence[Problem]) -> None:
    """Raise `UserError` where the sets depend on which columns make a task, and the user has not said."""
    refuse_doubts(train, held_out)
    for loaded in sources:
        if loaded.removed[NEARLY] > MOST_LEFT_OUT * len(loaded.problems):
            doubt = f"{loaded.removed[NEARLY]} rows of {loaded.name} ask nearly the same as a held-out row"
            raise ask_for_columns(doubt, loaded.problems[0])
