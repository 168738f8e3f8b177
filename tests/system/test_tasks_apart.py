"""With an environment, which rows are one task: no label gets a held-out task into training, and no row is lost."""

import json

import pytest

from mcts_core import UserError
from tests.support.acting import SHOP
from tests.support.runs import do, opened

TARGETS = range(100)


@pytest.fixture
def prepared(tmp_path_factory):
    def prepare(train, test=(), *settings, environment=f"environment.factory={SHOP}:Till"):
        folder, given = (
            tmp_path_factory.mktemp("rows"),
            ["warm_start.problems=0", "prompt.max_tokens=4000", environment],
        )
        for name, rows in {"train": train, "test": test}.items():
            (folder / name).write_text("\n".join(map(json.dumps, rows)))
            given += [f"data.{name}={folder / name}"] if rows else []
        with opened(folder / "run", *given, *settings) as run:
            do(run, 0, "prepare")
            return {name: [p.columns for p in run.record.problems(name)] for name in run.record.sets}

    return prepare


LABELS = {
    "an id": lambda side, n: {"task_id": f"{side}-{n}"},
    "a column of one file": lambda side, n: {"source": "benchmark"} if side == "test" else {},
    "the split": lambda side, n: {"part": side},
    "a nested one": lambda side, n: {"info": {"seen": side, "again": n}},
}


@pytest.mark.parametrize("prompt", ["Reach the target.", "Reach {}."])
@pytest.mark.parametrize("label", LABELS)
def test_a_label_never_gets_a_test_task_into_training(prepared, label, prompt):
    train, test = (
        [{"prompt": prompt.format(n), "target": n} | LABELS[label](side, n) for n in targets]
        for side, targets in (("train", TARGETS), ("test", TARGETS[:20]))
    )
    with pytest.raises(UserError, match=r"Set data.task_columns to those of \[target"):
        prepared(train, test)
    sets = prepared(train, test, "data.task_columns=[target]")
    assert len(sets["test"]) == 20 and len(sets["train"]) > 60 and min(row["target"] for row in sets["train"]) >= 20


def test_rows_with_one_prompt_stay_on_one_side_of_a_drawn_split(prepared):
    sets = prepared([{"prompt": f"Charge me for {n // 10} pens.", "target": n % 10, "id": n} for n in range(300)])
    prompts = [{row["prompt"] for row in rows} for rows in sets.values()]
    assert sum(map(len, sets.values())) == 300 and len(prompts) == 3 and sum(map(len, prompts)) == 30


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": f"Play {game}.", "env": game} for game in ("wordle", "catch") for _ in range(500)],
        [{"prompt": "Play.", "env": game} for game in ("wordle", "catch") for _ in range(500)],
        [{"prompt": "Play."}] * 1000,
        [{"prompt": "Play.", "index": n} for n in range(1000)],
    ],
    ids=["two games", "two games with one prompt", "one game", "numbered"],
)
def test_every_row_of_a_game_is_a_problem(prepared, rows):
    assert {name: len(found) for name, found in prepared(rows).items()} == {"train": 872, "validation": 64, "test": 64}


@pytest.mark.parametrize("copies", [2, 12])
def test_copies_of_a_task_are_not_on_both_sides(prepared, copies):
    sets = prepared([{"prompt": "Reach the target.", "target": n} for n in TARGETS] * copies)
    targets = [{row["target"] for row in rows} for rows in sets.values()]
    assert len(targets) == 3 and sum(map(len, targets)) == 100


def test_task_columns_must_exist(prepared):
    with pytest.raises(UserError, match="names `goal`, which no row"):
        prepared([{"prompt": "Go.", "target": 1}], (), "data.task_columns=[goal]")


def test_a_long_instruction_does_not_make_all_questions_alike(prepared):
    instruction = " ".join(f"Rule {n} is to be followed." for n in range(40))
    train, test = (
        [{"prompt": f"{instruction} Does gene G{n} bind to protein P{n * 7}?", "answer": "yes"} for n in numbers]
        for numbers in (TARGETS, range(90, 110))
    )
    sets = prepared(train, test, "data.validation_size=0", environment="seed=0")
    assert len(sets["train"]) == 90


def reach(targets, **columns):
    return [{"prompt": f"Reach {n}.", "target": n} | columns for n in targets]


SAME_TASKS = {
    "many copies in training": (reach(TARGETS) * 10, reach(range(20))),
    "many copies in the test": (reach(TARGETS), reach(range(5)) * 16),
    "one row": (reach(TARGETS), reach([3])),
    "a null column": (reach(TARGETS), reach(range(20), note=None)),
    "floats": (reach(TARGETS), [row | {"target": float(row["target"])} for row in reach(range(20))]),
    "text": (reach(TARGETS), [row | {"target": str(row["target"])} for row in reach(range(20))]),
}


def shared_targets(sets):
    return set.intersection(*({float(row["target"]) for row in sets[name]} for name in ("train", "test")))


@pytest.mark.parametrize("settings", [[], ["data.task_columns=[target]"]])
@pytest.mark.parametrize("case", SAME_TASKS)
def test_neither_copies_nor_spelling_get_a_test_task_into_training(prepared, case, settings):
    sets = prepared(*SAME_TASKS[case], *settings)
    assert not shared_targets(sets)
    assert len(sets["test"]) == len(SAME_TASKS[case][1])


@pytest.mark.parametrize("other", [{}, {"system": "Take your time."}])
def test_nor_does_another_system_message(prepared, other):
    train, test = reach(TARGETS, **other), reach(range(20), system="Be brief.")
    with pytest.raises(UserError, match=r"Set data\.task_columns"):
        prepared(train, test)
    assert not shared_targets(prepared(train, test, "data.task_columns=[target]"))


def test_a_question_that_only_the_environment_reads_makes_a_task(prepared):
    rows = [{"prompt": "Use the tools.", "question": f"What is item {n}?", "target": 1} for n in TARGETS]
    sets = prepared(rows, rows[80:], "data.validation_size=0")
    assert {row["question"] for row in sets["train"]} == {row["question"] for row in rows[:80]}


def test_declared_tasks_are_never_taken_for_games(prepared):
    sets = prepared([row | {"id": n} for n, row in enumerate(reach(range(8)) * 20)], (), "data.task_columns=[target]")
    assert not shared_targets(sets)


def test_a_game_may_fill_both_files(prepared):
    sets = prepared([{"prompt": "Play."}] * 100, [{"prompt": "Play."}] * 20, "data.validation_size=0")
    assert (len(sets["train"]), len(sets["test"])) == (100, 20)
