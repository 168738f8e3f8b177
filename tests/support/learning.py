"""Whether training moved a model the right way, by plain forward passes that share nothing with the trainer."""

from statistics import fmean

import torch

from infra import models
from infra.runs.resolving import model_of
from mcts_core.learning.examples import ExampleGroup
from mcts_core.learning.pairs import PairRule
from mcts_core.learning.row_loss import RowLoss
from mcts_core.stretches import stretches_of
from tests.support.models import plain_logprobs

# Weight decay alone, which is all that a zero gradient leaves, moves these figures by a tenth of this at most.
CLEAR_GAIN = 0.001
MOST_BUNDLES = 48


def mean_logprob(model, prefix, tokens, observed=()):
    scores, start = [], 0
    for stretch in stretches_of(tokens):  # a later one has nothing before it, and its first token is never scored
        before, rest = (stretch[:1], stretch[1:]) if start else (prefix, stretch)
        places = range(start + len(stretch) - len(rest), start + len(stretch))
        scores += zip(places, plain_logprobs(model, before, rest) if rest else [], strict=True)
        start += len(stretch) + 1
    return fmean(logprob for place, logprob in scores if place not in observed)


def reward(model, prefix, tokens, observed=()):
    with torch.no_grad():
        return float(model.score(model.base_model(torch.tensor([prefix + tokens])).last_hidden_state[0, -1]))


def merit(folder, bundles, centred=False):
    """What an objective should raise: the chosen side's lead in likelihood or in score, or weighted likelihood.

    `centred` takes the weights for rewards, and so measures against their mean.
    """
    is_reward = models.is_reward_model(folder)
    model, rate = models.load_model(folder, "float32", reward=is_reward), reward if is_reward else mean_logprob
    if pairs := [(bundle.prompt + pair.prefix, pair) for bundle in bundles for pair in bundle.pairs]:
        return fmean(rate(model, before, pair.chosen) - rate(model, before, pair.rejected) for before, pair in pairs)
    traces = [(bundle.prompt + trace.prefix, trace) for bundle in bundles for trace in bundle.traces]
    counts = [trace.count for _, trace in traces]
    mean = fmean([trace.weight for _, trace in traces], counts) if centred else 0
    return fmean(
        [(trace.weight - mean) * rate(model, before, trace.tokens, trace.observed) for before, trace in traces], counts
    )


def examples(record, number, most=MOST_BUNDLES):
    return list(record.read(ExampleGroup, record.require(number, "pairs"), "examples.jsonl"))[:most]


def assert_learned(record, number=1, most=MOST_BUNDLES):
    bundles = examples(record, number, most)
    centred = record.header["config"]["train"]["objective"] in ("ppo", "value")
    before, after = (merit(model_of(record, each, trust=True), bundles, centred) for each in (number - 1, number))
    assert after - before > CLEAR_GAIN, f"round {number} went from {before:.4f} to {after:.4f}"


def row_loss(bundles, scores, baseline, config):
    return RowLoss(config)(bundles, scores, baseline)


def select_pairs(tree, config, max_tokens, seed):
    return PairRule(config, max_tokens)(tree, seed)
