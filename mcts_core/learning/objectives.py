"""The loss of one row, under any objective. A new objective is a branch here, not another training loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from mcts_core.config import TrainConfig
from mcts_core.learning import losses
from mcts_core.learning.examples import Bundle, Pair, Trace, shared_length
from mcts_core.learning.scoring import Scores

Figures = dict[str, Tensor]


@dataclass(slots=True)
class Baseline:
    """What is computed once for a row, before any update. Shapes are those of its `Scores`."""

    reference: Tensor | None = None
    values: Tensor | None = None
    advantages: Tensor | None = None
    returns: Tensor | None = None


def example_count(bundle: Bundle) -> int:
    """What a bundle's summed loss is averaged over."""
    return sum(trace.count for trace in bundle.traces) or len(bundle.pairs)


def row_loss(bundles: Sequence[Bundle], scores: Scores, baseline: Baseline, config: TrainConfig) -> Figures:
    """Sums over the row's examples: `loss`, the lessons' `ptx_loss`, and figures to log."""
    pairs = [pair for bundle in bundles for pair in bundle.pairs]
    traces = [trace for bundle in bundles for trace in bundle.traces]
    figures = {"loss": scores.scores.new_zeros(())}
    if config.objective == "tree" and traces:
        figures = _tree_loss(pairs, traces, scores, baseline, config)
    elif pairs:
        figures = _pair_loss(pairs, scores, baseline, config)
    elif traces:
        figures = _trace_loss(traces, scores, baseline, config)
    lessons = slice(2 * len(pairs) + len(traces), None)
    return figures | {"ptx_loss": losses.nll(scores.scores[lessons], scores.mask[lessons]).sum()}


def _pair_loss(pairs: list[Pair], scores: Scores, baseline: Baseline, config: TrainConfig) -> Figures:
    chosen, rejected = slice(len(pairs)), slice(len(pairs), 2 * len(pairs))
    policy, mask = scores.scores, scores.mask
    if config.objective == "reward":
        margin = policy[chosen, 0] - policy[rejected, 0]
        return {"loss": losses.dpo(margin, 1.0).sum(), "accuracy": (margin > 0).sum(), "margin": margin.sum()}

    assert baseline.reference is not None
    # The tokens that both sides begin with say nothing about the preference, and do not count towards length.
    shared = torch.tensor([shared_length(pair.chosen, pair.rejected) for pair in pairs], device=policy.device)
    differs = torch.arange(mask.shape[1], device=policy.device) >= shared[:, None]
    exponent = float(config.objective == "ipo") if config.length_exponent is None else config.length_exponent
    won, lost = (
        losses.log_ratio(policy[side], baseline.reference[side], mask[side] & differs, exponent)
        for side in (chosen, rejected)
    )
    margin = won - lost
    if config.objective == "ipo":
        loss = losses.ipo(margin, config.beta)
    else:
        smoothing = margin.new_tensor([pair.smoothing for pair in pairs]) if config.objective == "cdpo" else 0.0
        loss = losses.dpo(margin, config.beta, smoothing)
    chosen_nll = losses.nll(policy[chosen], mask[chosen])
    return {
        "loss": (loss + config.nll_weight * chosen_nll).sum(),
        "accuracy": (margin > 0).sum(),
        "margin": margin.sum(),
        "chosen_logprob": -chosen_nll.sum(),
        "rejected_logprob": losses.masked_mean(policy[rejected], mask[rejected]).sum(),
        "chosen_reference_logprob": losses.masked_mean(baseline.reference[chosen], mask[chosen]).sum(),
    }


def _tree_loss(
    pairs: list[Pair], traces: list[Trace], scores: Scores, baseline: Baseline, config: TrainConfig
) -> Figures:
    """The right answers' likelihood, and a contrast at each fork."""
    rows = slice(2 * len(pairs), 2 * len(pairs) + len(traces))
    nll = losses.nll(scores.scores[rows], scores.mask[rows])
    figures = {"loss": (nll * nll.new_tensor([trace.weight for trace in traces])).sum(), "logprob": -nll.sum()}
    if not pairs:
        return figures
    if config.contrast == "dpo":
        contrast = _pair_loss(pairs, scores, baseline, config)["loss"]
    else:
        chosen, rejected = scores.scores[: 2 * len(pairs), 0].chunk(2)
        contrast = losses.dpo(chosen - rejected, 1.0).sum()
    return figures | {"loss": figures["loss"] + config.contrast_weight * contrast, "contrast": contrast}


def _trace_loss(traces: list[Trace], scores: Scores, baseline: Baseline, config: TrainConfig) -> Figures:
    rows = slice(len(traces))
    policy, mask = scores.scores[rows], scores.mask[rows]
    weights, counts = (policy.new_tensor([getattr(trace, name) for trace in traces]) for name in ("weight", "count"))
    figures = {"logprob": losses.masked_mean(policy, mask)}
    forced = torch.zeros_like(mask)
    for row, trace in enumerate(traces):
        if trace.forced:
            forced[row, trace.forced] = True

    def surrogate(advantages: Tensor) -> Tensor:
        """A forced token has a ratio of 1. It is imitated if it paid, and not pushed down, as it was not taken."""
        old = torch.where(forced, policy.detach(), _sampled_logprobs(traces, policy))
        advantages = torch.where(forced, advantages.clamp(min=0), advantages)
        return losses.clipped_policy(policy, old, advantages, mask, config.ratio_clip)

    if baseline.reference is not None:
        figures["kl"] = losses.kl_estimate(policy, baseline.reference[rows], mask & ~forced)
    if config.objective == "grpo":
        loss = surrogate(weights[:, None])
        figures["loss"] = loss + config.kl_weight * figures.get("kl", 0.0)
    elif config.objective == "ppo":
        assert scores.values is not None and baseline.values is not None
        assert baseline.advantages is not None and baseline.returns is not None
        loss = surrogate(baseline.advantages)
        figures["value_loss"] = losses.clipped_value(
            scores.values[rows], baseline.values, baseline.returns, mask, config.ppo.value_clip
        )
        figures["loss"] = loss + config.ppo.value_weight * figures["value_loss"]
    elif config.objective == "value":
        assert scores.values is not None
        odds = losses.log_odds(policy, scores.values[rows], mask)
        figures["value_loss"] = binary_cross_entropy_with_logits(odds, weights, reduction="none")
        figures["loss"] = figures["value_loss"] + config.nll_weight * (weights == 1) * losses.nll(policy, mask)
    else:
        figures["loss"] = weights * losses.nll(policy, mask)
    return {name: (counts * figure).sum() for name, figure in figures.items()}


def estimate_advantages(bundles: Sequence[Bundle], scores: Scores, baseline: Baseline, config: TrainConfig) -> None:
    """Fill in PPO's values, advantages and returns, from the critic as it stood when the round began."""
    traces = [trace for bundle in bundles for trace in bundle.traces]
    assert scores.values is not None
    rows, ppo = slice(len(traces)), config.ppo
    baseline.values, mask = scores.values[rows], scores.mask[rows]
    old = _sampled_logprobs(traces, baseline.values)
    reference = old if baseline.reference is None else baseline.reference[rows]
    final = old.new_tensor([trace.weight for trace in traces])
    rewards = losses.token_rewards(final, old, reference, mask, config.kl_weight, ppo.score_clip)
    baseline.advantages, baseline.returns = losses.gae(rewards, baseline.values, mask, ppo.gamma, ppo.gae_lambda)


def _sampled_logprobs(traces: list[Trace], like: Tensor) -> Tensor:
    return torch.stack([pad(like.new_tensor(t.logprobs), (0, like.shape[1] - len(t.logprobs))) for t in traces])
