"""Training from a script: a session learns what a run does, and keeps it when its trainer is lost."""

import os
import signal

import pytest

from infra import open_session, read_problems
from infra.runs.resolving import model_of
from mcts_core import UserError
from tests.support.learning import assert_learned
from tests.support.models import weight_gap
from tests.support.runs import do, opened
from tests.system.test_schedules import ranks

pytestmark = pytest.mark.slow
STEERED = {"train.learning_rate": "null", "train.movement": 0.02, "train.batch_size": 4, "train.epochs": 2}
STEERED["train.warmup_updates"] = 80  # the whole rate would wreck so small a model in a round of 16 problems
METHODS = {
    "the default": {"search.strategy": "repair", "search.judge.kind": "outcome", "train.objective": "tree"} | STEERED,
    "averaged over rounds": {"search.strategy": "repair", "train.objective": "tree", "train.average_rounds": 2}
    | STEERED,
    "grpo with an adapter": {
        "search.strategy": "sample",
        "search.judge.kind": "outcome",
        "search.temperature": 0.8,
        "train.objective": "grpo",
        "train.lora.rank": 4,
        "train.learning_rate": 1e-3,
    },
    "dpo with a fixed reference": {"search.iterations": 1},
}


@pytest.mark.parametrize("method", METHODS)
def test_a_session_ends_with_the_weights_of_a_run_though_its_trainer_is_killed(warmed, tmp_path, method):
    settings = [f"{key}={value}" for key, value in METHODS[method].items()]
    with opened(warmed, *settings, "search.problems=16", "rounds=3", "tracking.enabled=false") as run:
        for number in (1, 2, 3):
            do(run, number, "search", "pairs", "train")
        record, rounds = run.record, {number: list(run.plan(number).problems()) for number in (1, 2, 3)}
    assert_learned(record, 1)
    with open_session(f"{warmed}@0") as session:
        for number, problems in rounds.items():
            figures = session.learn(session.search(problems))
            assert figures["updates"] == record.summary(number, "train")["updates"] > 0
            assert figures["sampled_tokens"] == record.summary(number, "search")["sampled_tokens"]
            if number == 2:
                [rank] = ranks()
                os.kill(rank.pid, signal.SIGKILL)
                rank.wait(30)
        saved = session.save(tmp_path / "model")
    # The order of a batch changes the last digit of the sampled log-probabilities, which grpo reads.
    assert weight_gap(saved, model_of(record, 3)) < 1e-5 < weight_gap(saved, model_of(record, 2))
    assert not ranks()


def test_a_session_writes_no_model_until_it_is_asked_to_and_replaces_nothing(smoke, tmp_path, monkeypatch):
    monkeypatch.setenv("MCTS_DPO_HOME", str(tmp_path / "home"))
    problems, sessions = read_problems("small-sums", count=8), tmp_path / "home/sessions"
    with open_session(f"{smoke.address}@0", strategy="repair", train={"objective": "tree"}) as session:
        assert session.learn([]) == {"sampled_tokens": 0, "examples": 0, "updates": 0}
        assert weight_gap(session.save(tmp_path / "before"), smoke.model(0)) == 0
        assert session.learn(session.search(problems))["updates"]
        assert all("memfd" in file.resolve().name for file in sessions.rglob("*.safetensors"))
        for rank in ranks():
            rank.kill()
            rank.wait(30)
        assert weight_gap(session.save(tmp_path / "after"), smoke.model(0)) > 0
        assert len(session.search(problems)) == 8
        with pytest.raises(UserError, match="holds files"):
            session.save(tmp_path / "before")
        with pytest.raises(UserError, match="is no tree"):
            session.learn(problems)
    assert not list(sessions.iterdir())
    with pytest.raises(UserError, match=r"train\.tokens needs `mcts-dpo run`"):
        open_session(f"{smoke.address}@0", train={"tokens": 100})
