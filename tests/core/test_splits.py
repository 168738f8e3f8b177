import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infra import models
from mcts_core import records
from mcts_core.config import DataConfig, PromptConfig, Source
from mcts_core.problems.generators import GENERATORS, generate
from mcts_core.problems.overlap import HeldOut
from mcts_core.problems.splits import Loaded, make_splits
from mcts_core.problems.types import Problem
from tasks.prepare import length_check

POOL = [Problem(str(n), "math", f"What is {n} plus {n * 7}?", str(n * 8)) for n in range(200)]
STORY = (
    "A farmer keeps hens in a barn behind his house, and every morning he gathers twelve eggs and sells them "
    "at the market in town. How many eggs does he sell in one week"
)


def split(train, test=(), fits=lambda problem: True, source=None, **sizes):
    def loaded(problems, **options):
        return [Loaded(Source(source="x", **options), "x", list(problems))] if problems else []

    config = DataConfig(**{"validation_size": 20, "test_size": 20} | sizes)
    return make_splits(loaded(train, **source or {}), [], loaded(test), config, fits)


def ids(sets):
    return {name: [problem.id for problem in problems] for name, problems in sets.items()}


@given(st.randoms(use_true_random=False))
def test_sets_are_disjoint_keep_groups_whole_and_ignore_row_order(rng):
    pool = [replace(problem, group=f"g{int(problem.id) // 3}") for problem in POOL[:60]]
    sets, _ = split(rng.sample(pool, len(pool)))
    groups = [{problem.group for problem in problems} for problems in sets.values()]
    assert len(sets) == 3 and sum(map(len, groups)) == 20 and sum(map(len, sets.values())) == 60
    assert ids(sets) == ids(split(pool)[0])


def test_adding_rows_moves_only_what_they_displace():
    before, after = (
        set(ids(split(pool, test=POOL[:1], validation_size=0, source={"count": 50})[0])["train"])
        for pool in (POOL[:180], POOL)
    )
    assert after - before and all(int(name) >= 180 for name in after - before)


@pytest.mark.parametrize(
    ("amount", "size", "most"), [({"proportion": 0.25}, 40, 1), ({"proportion": 2.5}, 400, 3), ({"count": 7}, 7, 1)]
)
def test_proportions_and_counts(amount, size, most):
    train = split(POOL, source=amount)[0]["train"]
    assert len(train) == len({problem.key for problem in train}) == size and max(p.copy for p in train) + 1 == most


def test_every_removed_row_is_accounted_for():
    extra = [
        replace(POOL[0], id="again", question=POOL[0].question.upper() + " "),
        replace(POOL[1], id="conflict", answer="-1"),
        Problem("exact", "math", f"{STORY}?", "84"),
        Problem("near", "math", f"{STORY.replace('week', 'month')}?", "360"),
        Problem("long", "math", "long " * 99, "1"),
    ]
    sets, card = split(
        POOL[:10] + extra, [Problem("held", "math", f"{STORY}?", "84")], lambda p: p.id != "long", validation_size=0
    )
    assert card["sources"][0]["removed"] == {
        "duplicate": 1,
        "conflicting answers": 2,
        "matches a held-out problem": 1,
        "nearly matches a held-out problem": 1,
        "too long for prompt.max_tokens": 1,
    }
    assert len(sets["train"]) == 9 and {entry["removed"] for entry in card["overlaps"]} == {"exact", "near"}


SENTENCES = st.lists(st.sampled_from("abc"), min_size=1, max_size=12).map(
    lambda words: Problem("", "math", " ".join(words))
)


@given(st.lists(SENTENCES, max_size=8), st.lists(SENTENCES, max_size=5), st.sampled_from([0.3, 0.6, 0.8, 1]))
def test_the_index_finds_what_comparing_all_pairs_finds(held, problems, threshold):
    def _trigrams(problem):
        words = problem.question.split()
        return set(zip(words, words[1:], words[2:], strict=False)) or {tuple(words)}

    for problem, match in zip(problems, HeldOut(held, threshold).matches(problems), strict=True):
        mine = _trigrams(problem)
        similar = [other for other in held if len(mine & _trigrams(other)) >= threshold * len(mine | _trigrams(other))]
        assert (match and match[1]) == (problem if problem in held else similar[0] if similar else None)


def test_a_changed_problem_has_a_key_of_its_own():
    problem = replace(POOL[0], id="").identified()
    assert problem.id == problem.key == POOL[0].key != replace(problem, question="Why?").key
    assert replace(problem, copy=1).key == f"{problem.key}-1" and b'key"' not in records.dump(problem)


def test_lengths_measured_in_batches_equal_those_measured_singly(tiny):
    prompter = models.load_prompter(tiny, PromptConfig(max_tokens=170))
    problems = [Problem("", "math", "é" * n) for n in range(1, 60)]
    expected = [len(prompter.prompt(problem.without_labels())) <= 170 - 16 for problem in problems]
    for fits in (length_check(prompter, problems), length_check(prompter)):
        assert list(map(fits, problems)) == expected and 0 < sum(expected) < len(problems)


@pytest.mark.parametrize("name", GENERATORS)
def test_generated_solutions_are_sound(name):
    problems = list(generate(name, 300, 0, "train"))
    assert len({problem.question for problem in problems}) == 300
    for problem in problems:
        steps = re.findall(r"(\d+) ?([-+*]) ?(\d+) ?= ?(\d+)", problem.solution)
        assert len(steps) == len(problem.solution.splitlines()) >= 2 and steps[-1][3] == problem.answer
        assert all(
            {"+": int(a) + int(b), "-": int(a) - int(b), "*": int(a) * int(b)}[op] == int(c) for a, op, b, c in steps
        )
