"""The losses, as pure functions. Token tensors are [examples, tokens]; each loss returns one number an example."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def _log_sigmoid(values: Tensor) -> Tensor:
    return -(-values).logaddexp(values.new_zeros(()))


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Each example's mean over the tokens where `mask` is true, or 0 if there are none."""
    return (values * mask).sum(-1) / mask.sum(-1).clamp(min=1)


def log_ratio(policy: Tensor, reference: Tensor, mask: Tensor, length_exponent: float) -> Tensor:
    """How much likelier the policy makes each example: sum(log policy - log reference) / length ** exponent."""
    return ((policy - reference) * mask).sum(-1) / mask.sum(-1).clamp(min=1) ** length_exponent


def dpo(margin: Tensor, beta: float, smoothing: Tensor | float = 0.0) -> Tensor:
    """The DPO loss: -(1 - e) log sigmoid(beta h) - e log sigmoid(-beta h).

    h is the `margin`, the chosen log-ratio minus the rejected one. e is the `smoothing`, the chance of a wrong label.
    """
    return -(1 - smoothing) * _log_sigmoid(beta * margin) - smoothing * _log_sigmoid(-beta * margin)


def ipo(margin: Tensor, beta: float) -> Tensor:
    """The IPO loss: (h - 1 / (2 beta)) ** 2, where h is the `margin`."""
    return (margin - 1 / (2 * beta)) ** 2


def nll(logprobs: Tensor, mask: Tensor) -> Tensor:
    """Each example's mean negative log-likelihood."""
    return -masked_mean(logprobs, mask)


def log_odds(logprobs: Tensor, allowances: Tensor, mask: Tensor) -> Tensor:
    """A value model's log-odds that a response ends right: sum(log p(token) + allowance(position)).

    Each token costs its surprise. A linear head learns how much of that a position allows, as where wording is free.
    """
    return ((logprobs + allowances) * mask).sum(-1)


def clipped_policy(
    logprobs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor, clip: float, extra: float = 0
) -> Tensor:
    """The clipped policy-gradient loss: -mean(min(r A, clip(r, 1 - c, 1 + c + extra) A)).

    At each token, r is policy / old policy and A is the advantage.
    """
    ratio = (logprobs - old).exp()
    return -masked_mean((ratio * advantages).minimum(ratio.clamp(1 - clip, 1 + clip + extra) * advantages), mask)


def kl_estimate(logprobs: Tensor, reference: Tensor, mask: Tensor) -> Tensor:
    """An estimate of the KL divergence from the reference: mean(exp(d) - d - 1), for d = log reference - log policy.

    It is unbiased, and never negative.
    """
    difference = reference - logprobs
    return masked_mean(difference.exp() - difference - 1, mask)


def divergence(own: Tensor, other: Tensor) -> Tensor:
    """The KL divergence, sum(p (log p - log q)), over the tokens of the last dimension and all the rest as one."""
    own_rest, other_rest = ((1 - side.exp().sum(-1)).clamp(min=1e-6) for side in (own, other))
    return (own.exp() * (own - other)).sum(-1) + own_rest * (own_rest / other_rest).log()


def clipped_value(values: Tensor, old: Tensor, returns: Tensor, mask: Tensor, clip: float) -> Tensor:
    """PPO's loss for the critic: mean(max((V - R) ** 2, (clip(V, old - c, old + c) - R) ** 2)) / 2."""
    clipped = values.clamp(old - clip, old + clip)
    return masked_mean((values - returns).square().maximum((clipped - returns).square()), mask) / 2


def token_rewards(
    scores: Tensor, old: Tensor, reference: Tensor, mask: Tensor, kl_weight: float, clip: float
) -> Tensor:
    """PPO's reward at each token: -kl_weight (log old - log reference), plus the clipped score at the last token."""
    rewards = -kl_weight * (old - reference) * mask
    rewards[list(range(len(rewards))), mask.sum(-1) - 1] += scores.clamp(-clip, clip)
    return rewards


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation: each token's advantage A, and its return A + V.

    A_t = d_t + gamma lambda A_t+1, where d_t = r_t + gamma V_t+1 - V_t.
    """
    values = values * mask
    following = values.roll(-1, -1)
    following[:, -1] = 0
    deltas = (rewards + gamma * following - values) * mask
    advantages = deltas.new_zeros(deltas.shape)
    running = deltas.new_zeros(len(deltas))
    for step in reversed(range(deltas.shape[1])):
        advantages[:, step] = running = deltas[:, step] + gamma * lam * running
    return advantages, advantages + values
