"""Telling the user early that it cannot work, and at once that it does harm."""

import json

import pytest

from infra.runs.record import RunRecord
from tests.support.runs import LEAST

pytestmark = pytest.mark.slow


def test_a_preview_tells_a_model_with_some_skill_from_one_with_none(warmed, tmp_path, cli):
    found = json.loads(cli("preview", "smoke", "--out", warmed, "--problems", 32, "--json").out)
    assert found["promising"] and found["pass_at_k"] >= found["mixed"] > 0.1 and found["pass_at_k"] > found["pass_at_1"]
    hopeless = cli("preview", "smoke", "--out", tmp_path / "untrained", *LEAST).out
    assert "too little to learn from" in hopeless and "warm" in hopeless and "pass@8" in hopeless


def test_a_round_that_does_harm_is_named(warmed, flow):
    said = flow("run", "smoke", "--out", warmed, "rounds=1", "train.learning_rate=0.1", "tracking.enabled=false").err
    assert "Training has done harm" in said and "far enough to make it forget" in said


def test_with_no_rate_given_each_round_steers_by_the_last(warmed, flow):
    method = ["search.strategy=repair", "search.judge.kind=outcome", "train.objective=tree", "train.learning_rate=null"]
    flow(
        "run", "smoke", "--out", warmed, *method, "search.problems=96", "train.movement=0.02", "tracking.enabled=false"
    )
    first, second = (RunRecord(str(warmed)).summary(number, "train") for number in (1, 2))
    assert (second["peak_rate"] > first["peak_rate"]) == (first["movement"] < 0.02)
    assert second["peak_rate"] != first["peak_rate"]
