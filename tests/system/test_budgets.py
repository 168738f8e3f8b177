"""Rounds with a budget of tokens, problems that come back, and a warm start that stops on accuracy."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flows.scheduling.table import Stage, perform
from infra.store.journal import Journal
from mcts_core.search.curriculum import Backlog
from tasks import search
from tests.support.models import weight_gap
from tests.support.runs import do, one_round, opened

REPAIR = ["search.strategy=repair", "search.judge={kind: outcome}", "train.objective=tree"]
BUDGET = [*REPAIR, "search.tokens=6000", "search.problems=700", "search.leaves=2"]


@given(st.sets(st.integers(0, 11)), st.integers(0, 30), st.integers(1, 12), st.floats(0, 0.99))
def test_a_round_never_holds_a_problem_twice(unsolved, fresh, size, share):
    drawn = [place % 12 for place, _ in Backlog(fresh, list(unsolved)).draw(size, 12, share)]
    assert len(set(drawn)) == size


@pytest.mark.slow
def test_rounds_keep_to_their_budgets_and_unsolved_problems_come_back(warmed, cli):
    with opened(warmed, *BUDGET, "search.revisit_share=0.1", "train.tokens=300", "train.updates=5") as run:
        for number in (1, 2):
            before = run.engine(number - 1).usage.sampled
            do(run, number, "search")
            decoded = run.engine(number - 1).usage.sampled - before
            do(run, number, "pairs", "train")
        first, second = ({tree.problem: tree for tree in run.record.trees(number)} for number in (1, 2))
        order = [problem.key for problem in run.record.problems("train")][run.config.warm_start.problems :]
    last = json.loads(cli("status", warmed, "--json").out)["rounds"][2]
    forced = sum(node.forced for tree in second.values() for node in tree.nodes)
    assert last["search"]["sampled_tokens"] == decoded + forced == pytest.approx(6000, rel=0.05)
    assert 300 <= last["examples"]["tokens"] < 332 and last["train"]["updates"] == 5
    unsolved, back = [key for key, tree in first.items() if not tree.solved], [key for key in second if key in first]
    assert back == unsolved[: len(second) // 10] != []
    fresh = [*first, *(key for key in second if key not in first)]
    assert fresh == order[: len(fresh)]


@pytest.mark.slow
def test_neither_shards_nor_a_crash_change_what_a_budget_buys(warmed, tmp_path, monkeypatch):
    other = shutil.copytree(warmed, tmp_path / "other")
    whole = one_round(other, *BUDGET, stages=("search",))
    add, written = Journal.add, []

    def fail_once(journal, name, record):
        if written.append(name) or len(written) == 40:
            raise OSError("injected")
        add(journal, name, record)

    monkeypatch.setattr(Journal, "add", fail_once)
    with opened(warmed, *BUDGET) as run:
        with pytest.raises(OSError, match="injected"):
            do(run, 1, "search")
        while search.needs_another_wave(run, 1):
            for shard in (2, 0, 1):
                perform(run, Stage("search", 1, shard=shard, shards=3))
        search.collect_trees(run, 1)
        found, expected = ([(t.problem, t.response(t.final)) for t in each.trees(1)] for each in (run.record, whole))
    assert found == expected


@pytest.fixture
def warm(tmp_path):
    """Warm-starts on problems whose answer is the question's last digit, and returns the run's record."""
    rows = "".join(f"{n},{n % 10},####{n % 10}\n" for n in range(100, 1000))
    (tmp_path / "copy.csv").write_text(f"question,answer,solution\n{rows}")

    def warm(name, *settings):
        with opened(tmp_path / name, f"data.train={tmp_path}/copy.csv", *settings) as run:
            do(run, 0, "prepare", "train", "evaluate")
        return run.record

    return warm


def updates(record):
    return record.summary(0, "train")["updates"]


@pytest.mark.slow
def test_a_warm_start_stops_at_the_first_check_that_its_averaged_weights_pass(warm):
    task = "warm_start={problems: 700, epochs: 20, learning_rate: 3e-3, check_every: 10}"
    averaged = warm("averaged", task, "warm_start.stop_accuracy=0.5", "warm_start.average_updates=10")
    assert updates(averaged) < 200 and averaged.validation_scores()[0] >= 0.5
    early = warm("early", task, "warm_start.stop_accuracy=0.01", "warm_start.average_updates=10")
    assert updates(early) < updates(averaged) and early.validation_scores()[0] < 0.5
    raw = warm("raw", task, "warm_start.stop_accuracy=0.01", f"warm_start.check_every={updates(averaged)}")
    assert updates(raw) == updates(averaged) and weight_gap(averaged.model(0), raw.model(0)) > 1e-3


@pytest.mark.slow
def test_by_default_a_warm_start_goes_on_while_validation_improves_and_keeps_its_best(warm):
    task = "warm_start={problems: 640, epochs: null, stop_loss: null, learning_rate: 3e-3}"
    best, one_pass = warm("best", task), warm("one pass", task, "warm_start.epochs=1")
    assert updates(one_pass) == 20 < best.summary(0, "train")["best_update"] <= updates(best) < 200
    assert one_pass.validation_scores()[0] < 0.5 and best.validation_scores()[0] > 0.9
    assert updates(warm("unchecked", task, "data.validation_size=0")) == 4 * 20
