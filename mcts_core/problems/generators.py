"""Problems made on the spot, with worked solutions, so that a first run downloads no data."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from mcts_core.problems.types import Problem
from mcts_core.seeds import derive_seed

NAMES = (
    *("Ada", "Ben", "Chloe", "Dev", "Elena", "Farid", "Grace", "Hugo"),
    *("Ivy", "Jon", "Kim", "Leo", "Maya", "Noor", "Omar", "Rosa"),
)
THINGS = ("apples", "books", "coins", "marbles", "pencils", "shells", "stamps", "stickers", "cards", "beads")
EVENTS = {
    "+": ("buys {n} more", "finds {n} more", "gets {n} more from a friend", "wins {n} more"),
    "-": ("gives away {n}", "loses {n}", "sells {n}", "gives {n} to a friend"),
    "*": ("ends up with {n} times as many",),
}


def word_problem(rng: random.Random, steps: int = 2) -> Problem:
    name, things = rng.choice(NAMES), rng.choice(THINGS)
    operators = rng.choices("+-*", weights=(3, 3, 1), k=steps)
    total = rng.randint(3, 9) if "*" in operators else rng.randint(6, 20)
    story = [f"{name} has {total} {things}."]
    lines: list[str] = []
    for operator in operators:
        if operator == "-" and total < 4:
            operator = "+"
        amount = rng.randint(2, {"+": 9, "-": min(9, total - 1), "*": 3}[operator])
        result = {"+": total + amount, "-": total - amount, "*": total * amount}[operator]
        story.append(f"{'Then ' if lines else ''}{name} {rng.choice(EVENTS[operator]).format(n=amount)}.")
        lines.append(f"{name} now has {total} {operator} {amount} = {result} {things}.")
        total = result
    question = " ".join([*story, f"How many {things} does {name} have now?"])
    return Problem("", "math", question, str(total), solution="\n".join(lines), level=f"{steps} steps")


def arithmetic_chain(rng: random.Random, steps: int = 3, largest: int = 20, lowest: int = 0) -> Problem:
    """Sums and differences, left to right, whose running total stays between `lowest` and 99."""
    total = rng.randint(max(1, lowest), 99)
    question, lines = str(total), []
    for _ in range(steps):
        change = rng.choice([n for n in range(-largest, largest + 1) if n and lowest <= total + n <= 99])
        question += f"{change:+}"
        lines.append(f"{total}{change:+}={total + change}")
        total += change
    return Problem("", "math", question, str(total), solution="\n".join(lines), level=f"{steps} steps")


GENERATORS: dict[str, Callable[[random.Random], Problem]] = {
    "word-problems": word_problem,
    "word-problems-3": lambda rng: word_problem(rng, steps=3),
    "small-sums": lambda rng: arithmetic_chain(rng, steps=2, largest=5),
    "arithmetic": arithmetic_chain,
    "arithmetic-5": lambda rng: arithmetic_chain(rng, steps=5),
    "arithmetic-8": lambda rng: arithmetic_chain(rng, steps=8, largest=9, lowest=10),
}
DEFAULT_COUNT = 5000
MAX_REPEATS = 1000


@dataclass(frozen=True)
class SourceRequest:
    """What a data source is asked for. `split` is `train`, `validation` or `test`, unless the source names another."""

    split: str
    seed: int
    count: int | None


def generator_source(name: str) -> Callable[[SourceRequest], Iterator[Problem]]:
    return lambda request: generate(name, request.count or DEFAULT_COUNT, request.seed, request.split)


def generate(name: str, count: int, seed: int, split: str) -> Iterator[Problem]:
    """Distinct problems; fewer than `count` only if the generator runs out. A larger count extends a smaller one."""
    rng = random.Random(derive_seed(name, seed, split))
    seen: set[str] = set()
    repeats = 0
    while len(seen) < count and repeats < MAX_REPEATS:
        problem = GENERATORS[name](rng)
        repeats = repeats + 1 if problem.question in seen else 0
        if not repeats:
            seen.add(problem.question)
            yield problem
