"""Every expected value is worked out here from its formula, with plain floats."""

import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mcts_core.config import TrainConfig
from mcts_core.config.train import NormaliserConfig
from mcts_core.learning import losses
from mcts_core.learning.advantages import group_weights
from mcts_core.learning.examples import ExampleGroup, Pair, Trace
from mcts_core.learning.normaliser import Normaliser
from mcts_core.learning.objectives.batch import Baseline
from mcts_core.learning.objectives.ppo import estimate_advantages
from mcts_core.learning.row_loss import RowLoss
from mcts_core.learning.schedule import first_peak, learning_rate, movement, next_peak, rounds_peak
from mcts_core.modelling.scoring import Scores
from tests.support.learning import row_loss

T = torch.tensor
# The sides share their first token. Past it, the log-ratios are 0.5 + 0.25 over two tokens, and -1 over one.
PAIR = ExampleGroup("", [0], [Pair([], [5, 6, 7], [5, 8], smoothing=0.2)])
POLICY = Scores(T([[-1.0, -2.0, -3.0], [-1.0, -4.0, 0.0]]), T([[True, True, True], [True, True, False]]))
REFERENCE = T([[-9.0, -2.5, -3.25], [-9.0, -3.0, 0.0]])


def softplus(x):
    return math.log1p(math.exp(x))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"objective": "dpo"}, softplus(-0.1 * 1.75)),
        ({"objective": "dpo", "length_exponent": 1}, softplus(-0.1 * 1.375)),
        ({"objective": "dpo", "length_exponent": 0.5}, softplus(-0.1 * (0.75 / 2**0.5 + 1))),
        ({"objective": "dpo", "nll_weight": 0.5}, softplus(-0.175) + 0.5 * 2),
        ({"objective": "cdpo"}, 0.8 * softplus(-0.175) + 0.2 * softplus(0.175)),
        ({"objective": "ipo"}, (1.375 - 5) ** 2),
    ],
)
def test_pair_objectives(settings, expected):
    assert float(row_loss([PAIR], POLICY, Baseline(REFERENCE), TrainConfig(**settings))["loss"]) == pytest.approx(
        expected
    )


def test_reward_objective():
    scores = Scores(T([[2.0], [0.5]]), T([[True], [True]]))
    assert float(row_loss([PAIR], scores, Baseline(), TrainConfig(objective="reward"))["loss"]) == pytest.approx(
        softplus(-1.5)
    )


def traced(weight, count=1):
    """One trace whose two tokens have become e^0.5 and e^-0.1 times as likely, and one lesson."""
    bundle = ExampleGroup("", [0], traces=[Trace([], [5, 6], weight, count, [-1.5, -1.9])], lessons=[Trace([], [7])])
    return [bundle], Scores(
        T([[-1.0, -2.0], [-7.0, 0.0]]), T([[True, True], [True, False]]), T([[0.5, 0.1], [0.0, 0.0]])
    )


@pytest.mark.parametrize(
    ("objective", "weight", "expected"),
    [
        ("sft", 1, 1.5),
        ("rwr", 0.4, 0.6),
        ("grpo", 2, -2 * (1.28 + math.exp(-0.1)) / 2),
        ("grpo", -2, 2 * (math.exp(0.5) + math.exp(-0.1)) / 2),
    ],
)
def test_trace_objectives_and_ptx(objective, weight, expected):
    figures = RowLoss(TrainConfig(objective=objective))(*traced(weight, count=3), Baseline(), mean_length=2)
    assert (float(figures["loss"]), float(figures["ptx_loss"])) == pytest.approx((3 * expected, 7))


def test_grpo_weighs_every_token_of_an_update_alike_and_needs_no_reference():
    def loss(mean_length, **settings):
        return float(RowLoss(TrainConfig(objective="grpo", **settings))(*traced(-1), Baseline(), mean_length)["loss"])

    summed = math.exp(0.5) + math.exp(-0.1)
    assert [loss(5), loss(5, average_over="answers")] == pytest.approx([summed / 5, summed / 2])
    assert [TrainConfig(objective=name).needs_reference for name in ("grpo", "ppo")] == [False, True]


def test_grpo_kl_term():
    baseline, config = (
        Baseline(T([[-2.0, -2.0], [0.0, 0.0]])),
        TrainConfig(objective="grpo", kl_weight=0.5, average_over="answers"),
    )
    assert float(row_loss(*traced(0), baseline, config)["loss"]) == pytest.approx(0.5 * (math.exp(-1) + 1 - 1) / 2)


def test_gae_ignores_padding():
    advantages, returns = losses.gae(T([[0.0, 1.0, 5.0]]), T([[0.5, 0.25, 9.0]]), T([[True, True, False]]), 0.9, 0.8)
    last = 1 - 0.25
    first = 0.9 * 0.25 - 0.5 + 0.9 * 0.8 * last
    assert advantages[0].tolist() == pytest.approx([first, last, 0])
    assert returns[0].tolist() == pytest.approx([first + 0.5, 1, 0])


def test_ppo_from_rewards_to_loss():
    config = TrainConfig(objective="ppo", kl_weight=0.1, ppo={"score_clip": 2, "value_weight": 0.5, "value_clip": 0.2})
    (bundles, scores), baseline = traced(weight=50), Baseline(T([[-2.5, -1.9], [0.0, 0.0]]))
    estimate_advantages(bundles, scores, baseline, config)
    last = 2 - 0.1  # the score is clipped to 2
    first = -0.1 * 1.0 + 0.1 - 0.5 + 0.95 * last
    assert baseline.advantages[0].tolist() == pytest.approx([first, last])
    moved = scores._replace(values=T([[1.5, 0.0], [0.0, 0.0]]))
    policy = -(1.2 * first + math.exp(-0.1) * last) / 2
    value = ((0.7 - (first + 0.5)) ** 2 + (0.0 - 2) ** 2) / 2 / 2  # the first value is clipped to 0.5 + 0.2
    assert float(row_loss(bundles, moved, baseline, config)["loss"]) == pytest.approx(policy + 0.5 * value)


def test_schedule():
    config = TrainConfig(schedule="cosine", warmup_updates=2, schedule_updates=6, final_rate_share=0.2)
    cosine = 0.2 + 0.8 * (1 + math.cos(math.pi / 4)) / 2
    assert [learning_rate(1, config, n, 0, 1) for n in (0, 1, 2, 3, 4, 6, 99)] == pytest.approx(
        [0.5, 1, 1, cosine, 0.6, 0.2, 0.2]
    )
    assert learning_rate(1, config.model_copy(update={"schedule": "linear"}), 2, 1, 9) == pytest.approx(0.8)
    each_round = config.model_copy(update={"schedule": "round"})
    assert [learning_rate(2, each_round, 50, done, 4) for done in range(4)] == pytest.approx([2, 1.6, 1.2, 0.8])


def test_movement_is_the_divergence_between_taking_a_token_and_not():
    expected = 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1)
    assert movement([math.log(0.5), -1.0, 0.0], [math.log(0.9), -1.0, 0.0]) == pytest.approx(expected / 3)


@given(st.floats(1e-3, 1e3))
def test_steering_finds_the_nearest_rate_whose_movement_is_in_range(good):
    config, peak = TrainConfig(movement=[0.01, 0.16]), 1.0
    for _ in range(11):
        peak = next_peak(peak, 0.04 * (peak / good) ** 2, config)
    assert peak == pytest.approx(min(max(1, good / 2), good * 2))


@pytest.mark.parametrize("moved", [0.008, 0.03, 0.068, 0.2])
def test_the_movements_of_our_good_runs_leave_the_rate_alone(moved):
    assert next_peak(1e-4, moved, TrainConfig()) == 1e-4


def test_a_model_with_nothing_left_to_learn_does_not_drive_the_rate_up_without_end():
    config, peak = TrainConfig(), None
    for _ in range(20):
        peak = rounds_peak(peak and next_peak(peak, 1e-7, config), 576, config)
    assert peak == 4 * first_peak(576, config)


PROMPTS, REWARDS = "aaabbc", [0, 3, 3, 1, 1, 5]


@pytest.mark.parametrize(
    ("method", "deviation", "expected"),
    [
        ("grpo", "group", [x / (2**0.5 + 1e-4) for x in (-2, 1, 1, 0, 0, 0)]),
        ("grpo", "largest", [x / (2**0.5 + 1e-4) for x in (-2, 1, 1, 0, 0, 0)]),
        ("grpo", "batch", [x / (statistics.pstdev(REWARDS) + 1e-4) for x in (-2, 1, 1, 0, 0, 0)]),
        ("rwr", "group", REWARDS),
        ("sft", "group", [0, 1, 1, 1, 1, 1]),
        ("grpo", "mean", [x / (2 + 1e-4) for x in (-2, 1, 1, 0, 0, 0)]),
    ],
)
def test_group_advantages(method, deviation, expected):
    assert group_weights(PROMPTS, REWARDS, method, deviation) == pytest.approx(expected)


def test_the_largest_deviation_scales_every_group():
    assert group_weights("aabb", [0, 4, 0, 1], "grpo", "largest")[2:] == pytest.approx([-0.25, 0.25], abs=1e-4)


def test_dividing_by_a_negative_mean_flips_no_advantage():
    assert group_weights("aa", [-3, -1], "grpo", "mean") == pytest.approx([-1, 1], abs=1e-3)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(-5, 5)), min_size=1))
def test_each_groups_advantages_sum_to_zero(samples):
    weights = group_weights(*zip(*samples, strict=True))
    for prompt in "abc":
        assert sum(w for (p, _), w in zip(samples, weights, strict=True) if p == prompt) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("moments", "mean", "variance"), [("running", 5, 16), ("exponential", 0.9 * 2 + 0.1 * 7, 0.9 + 0.1 * 16)]
)
def test_normalisers(moments, mean, variance):
    deviation = math.sqrt(variance)
    expected = {"affine": (9 - mean) / deviation, "scale": 9 / deviation, "translate": 9 - mean, "identity": 9}
    for transform, value in expected.items():
        normaliser = Normaliser(NormaliserConfig(moments=moments, transform=transform))
        normaliser.update([1, 3])
        normaliser.update([7 - 24**0.5, 7, 7 + 24**0.5])
        assert normaliser(9) == pytest.approx(value)


def test_a_forced_token_stays_out_of_the_importance_ratio():
    def loss_and_gradient(advantage, sampled):
        trace = Trace([], [5, 6], advantage, logprobs=[sampled, -2.0], forced=[0])
        scores = Scores(T([[-1.0, -2.0]], requires_grad=True), T([[True, True]]))
        baseline = Baseline(T([[sampled, -2.0]]))
        loss = row_loss(
            [ExampleGroup("", [0], traces=[trace])],
            scores,
            baseline,
            TrainConfig(objective="grpo", average_over="answers"),
        )["loss"]
        return float(loss.detach()), torch.autograd.grad(loss, scores.scores)[0].tolist()

    assert loss_and_gradient(1.0, -9.0) == loss_and_gradient(1.0, -1.0) == (-1.0, [[-0.5, -0.5]])
    assert loss_and_gradient(-1.0, -9.0) == (0.5, [[0.0, 0.5]])


def test_the_tree_loss_is_a_likelihood_and_a_contrast():
    bundle = ExampleGroup("", [0], [Pair([5], [6], [8])], [Trace([], [5, 6], weight=0.5)])
    scores = Scores(T([[-2.0, 0.0], [-0.5, 0.0], [-1.0, -2.0]]), T([[True, False], [True, False], [True, True]]))
    loss = row_loss([bundle], scores, Baseline(), TrainConfig(objective="tree", contrast="token", contrast_weight=0.1))[
        "loss"
    ]
    assert float(loss) == pytest.approx(0.5 * 1.5 + 0.1 * softplus(1.5))


def test_the_value_loss_is_the_cross_entropy_of_the_share_of_right_answers():
    scores = Scores(T([[-1.0, -2.0]]), T([[True, True]]), T([[0.5, 0.5]]))
    bundle = ExampleGroup("", [0], traces=[Trace([], [5, 6], weight=0.25)])
    loss = row_loss([bundle], scores, Baseline(), TrainConfig(objective="value"))["loss"]
    assert float(loss) == pytest.approx(0.25 * softplus(2) + 0.75 * softplus(-2))


def test_the_clipped_share_counts_tokens_that_have_already_moved_far_enough():
    traces = [Trace([], [5, 6], weight, 1, [-1.0, -1.0]) for weight in (1, -1)]
    now, mask = torch.tensor([[-0.5, -2.0], [-0.5, -0.9]]), torch.ones(2, 2, dtype=torch.bool)
    figures = row_loss(
        [ExampleGroup("", [0], traces=traces)], Scores(now, mask), Baseline(), TrainConfig(objective="grpo")
    )
    assert figures["clipped_share"] == 0.5  # summed over the two answers: one token of the first


def test_the_divergence_takes_the_other_tokens_as_one():
    own, other = torch.tensor([0.5, 0.2]).log(), torch.tensor([0.1, 0.8]).log()
    expected = 0.5 * math.log(0.5 / 0.1) + 0.2 * math.log(0.2 / 0.8) + 0.3 * math.log(0.3 / 0.1)
    assert float(losses.divergence(own, other)) == pytest.approx(expected) and losses.divergence(own, own) == 0
