"""A run that goes on while its sources and its settings change."""

import json
import os
import random
import time

import pytest

from flows.recipes.configuring import load_config
from flows.scheduling import rounds
from infra.run import Run
from infra.runs.record import RunRecord
from infra.runs.training_set import TrainingSet, numbers_in
from infra.runs.views.history import notes_by_round
from infra.runs.writing.upkeep import Survey
from infra.store import open_store
from mcts_core import UserError
from tasks import intake
from tests.support.stand_ins import BASE, METHODS, Killed, advance, kill_at, results

pytestmark = pytest.mark.usefixtures("stand_ins")


def row(number, error=0):
    return {"question": f"{number}+{3 * number}+{7 * number}", "answer": str(11 * number + error)}


def lines(rows):
    return "".join(json.dumps(each) + "\n" for each in rows)


def append(file, text):
    with file.open("a") as stream:
        stream.write(text)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "sums.jsonl").write_text(lines(map(row, range(100, 130))))
    return tmp_path / "sums.jsonl"


def config_of(source, count, *more):
    sizes = ["data.validation_size=3", "data.test_size=3", "warm_start.problems=0", "search.problems=4"]
    return load_config("smoke", [*BASE, *METHODS["repair"], *sizes, f"data.train={source}", f"rounds={count}", *more])


def searched(record, number):
    return {int(tree.question.partition("+")[0]) for tree in record.trees(number)}


def training_set(record, number):
    problems = TrainingSet(record, number)
    return {problem.question: problem.answer for problem in problems.problems(numbers_in(problems.queue.order))}


@pytest.mark.parametrize("seed", range(6))
def test_whatever_becomes_of_the_rows_no_held_out_problem_is_trained_on_and_no_stage_changes(
    tmp_path, file, monkeypatch, seed
):
    rng, rows, unused = random.Random(seed), list(map(row, range(100, 130))), iter(range(200, 999))
    more = [[], ["search.revisit_share=0.5"], ["search.balance_origins=true"]][seed % 3]
    record = advance(tmp_path / "run", config_of(file, 1, *more))
    held_out = {problem.question for problem in record.held_out()}
    finished, had, kills = dict(record.manifests), {tree.question for tree in record.trees(1)}, 0
    for number in range(2, 9):
        for change in rng.choices(["append", "append", "remove", "reorder", "duplicate", "correct", "held out"], k=2):
            if change == "append":
                rows += [row(next(unused)) for _ in range(rng.randrange(1, 7))]
            elif change == "remove":
                rows = [each for each in rows if rng.random() > 0.15]
            elif change == "reorder":
                rng.shuffle(rows)
            elif change == "duplicate":
                rows += rng.sample(rows, 3)
            elif change == "correct":
                place = rng.randrange(len(rows))
                rows[place] = rows[place] | {"answer": str(rng.randrange(9999))}
            else:
                rows.append({"question": f" {rng.choice(sorted(held_out))}  ", "answer": "5"})
        file.write_text(lines(rows))
        while True:
            with monkeypatch.context() as patch:
                kill_at(patch, rng.randrange(3, 60))
                try:
                    record = advance(tmp_path / "run", config_of(file, number, *more))
                    break
                except Killed:
                    kills += 1

        answers = {each["question"]: {e["answer"] for e in rows if e["question"] == each["question"]} for each in rows}
        expected = {q: min(found) for q, found in answers.items() if len(found) == 1 and q.strip() not in held_out}
        trees = {tree.question: tree.answer for tree in record.trees(number)}
        assert training_set(record, number) == expected and trees.items() <= expected.items()
        assert held_out.isdisjoint(trees) and {problem.question for problem in record.held_out()} == held_out
        assert all(record.manifests[name] == each for name, each in finished.items() if each.stage != "save")
        if not more and len(expected.keys() - had) >= 4:  # only a corrected problem may come before an unseen one
            repeated = trees.keys() & had
            assert all(
                len({t.answer for n in range(1, number + 1) for t in record.trees(n) if t.question == q}) > 1
                for q in repeated
            )
        finished, had = dict(record.manifests), had | trees.keys()
    assert kills and not list(Survey(record.address).verify())


def test_appended_rows_come_first_and_are_the_only_ones_read(tmp_path, file, monkeypatch):
    advance(tmp_path / "run", config_of(file, 1))
    append(file, lines(map(row, range(200, 206))))
    monkeypatch.delattr(intake._Reader, "_whole_change")
    record = advance(tmp_path / "run", config_of(file, 3))
    assert searched(record, 2) < set(range(200, 206)) < searched(record, 2) | searched(record, 3)
    assert searched(record, 3).isdisjoint(searched(record, 1)) and not record.get(3, "intake")
    assert notes_by_round(record) == {2: ["6 problems joined the training set and 0 left it"]}


def test_a_new_row_that_is_left_out_is_named_by_its_own_file(tmp_path, file, caplog):
    advance(tmp_path / "run", config_of(file, 1))
    append(file, lines([row(200), row(201) | {"answer": "n/a"}]))
    advance(tmp_path / "run", config_of(file, 2))
    assert f"the first is the new rows of {file}, line 2" in caplog.text


def test_files_join_from_a_folder_and_so_does_another_source(tmp_path, file):
    (folder := tmp_path / "days").mkdir()
    file.rename(folder / "monday.jsonl")
    advance(tmp_path / "run", config_of(folder, 1))
    (folder / "tuesday.csv").write_text("question,answer\n" + "".join(f"{n}+1+1,{n + 2}\n" for n in range(300, 304)))
    (folder / "wednesday.jsonl.part").write_text(lines(map(row, range(400, 404))))
    (folder / "thursday.parquet").write_bytes(b"PAR1 and no more")
    assert searched(advance(tmp_path / "run", config_of(folder, 2)), 2) == set(range(300, 304))
    file.write_text(lines(map(row, range(500, 504))))
    record = advance(tmp_path / "run", config_of(f"[{folder}, {file}]", 3))
    assert searched(record, 3) == set(range(500, 504)) and "data.train is" in notes_by_round(record)[3][0]
    (folder / "tuesday.csv").unlink()
    record = advance(tmp_path / "run", config_of(f"[{folder}, {file}]", 4))
    assert (record.summary(4, "intake")["added"], record.summary(4, "intake")["removed"]) == (0, 4)


@pytest.mark.slow
def test_objects_join_from_an_s3_prefix(tmp_path, file, s3):
    store = open_store("s3://runs/days")
    store.write("monday.jsonl", file.read_bytes())
    record = advance(tmp_path / "run", config_of(f"{store.address}/", 2))
    store.write("tuesday.jsonl", lines(map(row, range(300, 304))).encode())
    record = advance(record.address, config_of(f"{store.address}/", 3))
    assert not record.get(2, "intake") and searched(record, 3) == set(range(300, 304))


@pytest.mark.parametrize(
    ("name", "whole", "half", "rest"),
    [
        ("sums.jsonl", '{"question": "7+1+1", "answer": "9"}\n', '{"question": "700+1+1", "answer": "7', '02"}\n'),
        ("sums.csv", "7+1+1,9\n", "700+1+1,7", "02\n"),
    ],
)
def test_a_row_that_is_half_written_waits(tmp_path, name, whole, half, rest):
    rows, file = list(map(row, range(100, 130))), tmp_path / name
    table = "question,answer\n" + "".join("{question},{answer}\n".format(**each) for each in rows)
    file.write_text(table if name.endswith("csv") else lines(rows))
    advance(tmp_path / "run", config_of(file, 1))
    append(file, whole + half)
    found = training_set(advance(tmp_path / "run", config_of(file, 2)), 2)
    assert found["7+1+1"] == "9" and "700+1+1" not in found
    append(file, rest.rstrip())
    os.utime(file, (time.time() - 3600,) * 2)  # a file that has long ended without a line break is whole
    assert training_set(advance(tmp_path / "run", config_of(file, 3)), 3)["700+1+1"] == "702"


@pytest.mark.parametrize("left", [0, 0.3, None])
def test_a_file_that_is_being_rewritten_or_is_gone_does_no_harm(tmp_path, file, left):
    whole, before = file.read_text(), training_set(advance(tmp_path / "run", config_of(file, 1)), 1)
    if left is None:
        file.unlink()
    else:
        file.write_text(whole[: int(left * len(whole))])
    advance(tmp_path / "run", config_of(file, 2))
    file.write_text(whole)
    record = advance(tmp_path / "run", config_of(file, 4))
    assert training_set(record, 4) == before
    assert len(searched(record, 1) | searched(record, 2) | searched(record, 3) | searched(record, 4)) == 16


def test_a_relative_path_keeps_its_meaning_in_another_folder(tmp_path, file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    advance(tmp_path / "run", config_of(file.name, 1))
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / file.name).write_text(lines(map(row, range(900, 930))))
    monkeypatch.chdir(elsewhere)
    append(file, lines(map(row, range(200, 204))))
    assert searched(advance(tmp_path / "run", config_of(file.name, 2)), 2) == set(range(200, 204))


def test_a_tick_waits_until_enough_is_new(tmp_path, file):
    def tick():
        with Run(str(tmp_path / "run"), config_of(file, 9, "search.problems=20")) as run, run.writer.advancing():
            return rounds.advance(run, one_round=True)

    assert (tick(), tick()) == (1, 0)
    append(file, lines(map(row, range(200, 210))))
    assert tick() == 0
    append(file, lines(map(row, range(210, 216))))
    assert (tick(), tick()) == (1, 0)
    record = RunRecord(str(tmp_path / "run"))
    assert set(range(200, 216)) < searched(record, 2) and searched(record, 2).isdisjoint(searched(record, 1))


def test_a_setting_changes_from_the_next_round_on_as_it_would_in_a_fork(tmp_path, file):
    changes = ["train.learning_rate=0.001", "search.leaves=3"]
    record = advance(tmp_path / "run", config_of(file, 2))
    forked = advance(tmp_path / "fork", config_of(file, 4, *changes), parent=record, number=3)
    with pytest.raises(UserError, match="With more `rounds`"):
        advance(record.address, config_of(file, 2, *changes))
    for incomparable in ("prompt.system=Hello", "grading.seconds=1", "train.lora.rank=2", "data.test_size=2"):
        with pytest.raises(UserError, match=incomparable.partition("=")[0]):
            advance(record.address, config_of(file, 4, incomparable))
    changed = advance(record.address, config_of(file, 4, *changes))
    assert all(results(changed)[name] == files for name, files in results(forked).items() if name >= "0003")
    assert changed.require(2, "train") == record.require(2, "train")
    assert notes_by_round(changed) == {3: ["search.leaves is 3 (was 6)", "train.learning_rate is 0.001 (was null)"]}
    assert advance(record.address, config_of(file, 4, *changes)).manifests == changed.manifests


def test_a_folder_that_is_emptied_is_taken_to_be_gone(tmp_path, file):
    (folder := tmp_path / "inbox").mkdir()
    file = file.rename(folder / file.name)
    before = training_set(advance(tmp_path / "run", config_of(folder, 1)), 1)
    file.unlink()
    assert training_set(advance(tmp_path / "run", config_of(folder, 2)), 2) == before


def test_a_fork_with_other_problems_takes_them_from_its_first_round_on(tmp_path, file):
    parent = advance(tmp_path / "run", config_of(file, 2))
    (other := tmp_path / "other.jsonl").write_text(lines(map(row, range(500, 504))))
    assert searched(advance(tmp_path / "fork", config_of(other, 2), parent=parent, number=2), 2) == set(range(500, 504))


def test_rounds_that_trained_on_solutions_are_not_searched_when_later_ones_search(tmp_path):
    advance(tmp_path / "run", load_config("smoke", [*BASE, *METHODS["solutions"], "rounds=2"]))
    record = advance(tmp_path / "run", load_config("smoke", [*BASE, *METHODS["repair"], "rounds=3"]))
    assert [bool(record.get(number, "search")) for number in (1, 2, 3)] == [False, False, True]
