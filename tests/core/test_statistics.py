import numpy as np
import pytest
from scipy import stats

from mcts_core.evaluation import health
from mcts_core.evaluation.statistics import auc, paired_difference, pass_at_k, proportion


def test_against_scipy():
    found, expected = proportion([1] * 20 + [0] * 180), stats.binomtest(20, 200).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(tuple(expected))
    change = paired_difference([0] * 12 + [1] * 3 + [1] * 35, [1] * 12 + [0] * 3 + [1] * 35)
    assert (change.won, change.lost, change.mean) == (12, 3, 0.18)
    assert change.p_value == pytest.approx(stats.binomtest(3, 15).pvalue)
    first, second = [0.1, 0.5, 0.2, 0.9], [0.3, 0.4, 0.8, 1.4]
    assert paired_difference(first, second).p_value == pytest.approx(stats.ttest_rel(first, second).pvalue)


def test_pass_at_k_and_auc():
    assert [pass_at_k(4, 1, k) for k in (1, 2, 4)] == pytest.approx([0.25, 0.5, 1])
    assert auc([1, 2, 2, 3], [False, False, True, True]).mean == 3.5 / 4 and auc([1], [True]) is None


@pytest.mark.parametrize(("n", "p"), [(64, 0.1), (200, 0.5), (500, 0.85)])
def test_intervals_cover_about_95_percent(n, p):
    rng, covered = np.random.default_rng(0), np.zeros(3)
    for _ in range(1500):
        first = rng.random(n) < p
        second = np.where(rng.random(n) < 0.3, rng.random(n) < 0.6, first)
        shares = [pass_at_k(8, right, 1) for right in rng.binomial(8, rng.beta(2 * p, 2 * (1 - p), n))]
        found = (
            proportion(first.tolist()),
            paired_difference((first * 1).tolist(), (second * 1).tolist()),
            proportion(shares),
        )
        covered += [e.low <= truth <= e.high for e, truth in zip(found, (p, 0.3 * (0.6 - p), p), strict=True)]
    assert covered / 1500 == pytest.approx([0.95] * 3, abs=0.022)


FINE = {"problems": 100, "problems_with_examples": 50}


@pytest.mark.parametrize(
    ("summaries", "setting"),
    [
        (({"judge_auc": {"mean": 0.52, "low": 0.45, "high": 0.6, "n": 99}}, FINE, {}, {}), "search.judge.kind"),
        (({}, {"problems": 100, "problems_with_examples": 2}, {}, {}), "warm_start.problems"),
        (({}, FINE, {"last": {"chosen_logprob": -2, "chosen_reference_logprob": -1}}, {}), "train.nll_weight"),
        (({}, FINE, {}, {"looping_rate": 0.4, "cut_off_rate": 0.4}), "train.learning_rate"),
        (({}, {}, {}, {"looping_rate": 0, "cut_off_rate": 0.4}), "prompt.response_tokens"),
    ],
)
def test_each_warning_names_its_setting(summaries, setting):
    [warning] = health.warnings(*summaries)
    assert setting in warning


def test_a_healthy_round_has_no_warning():
    assert (
        health.warnings({"judge_auc": {"mean": 0.7, "low": 0.6, "high": 0.8, "n": 99}}, FINE, {}, {"looping_rate": 0})
        == []
    )
    counting = "".join(f"Step {n}: find how many cards she has.\n" for n in range(20))
    assert health.is_looping(counting, cut_off=True) and not health.is_looping("She has 3 + 4 = 7 cards.", cut_off=True)
