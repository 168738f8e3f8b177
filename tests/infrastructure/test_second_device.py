"""The scorer, every loss and the embedded engine, on a stand-in for a GPU that refuses tensors of the CPU."""

import copy
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
import transformers

from infra.engines.embedded.batcher import Batcher
from infra.engines.embedded.cohorts import Cohorts
from infra.engines.embedded.requests import Request
from infra.engines.embedded.runner import Runner
from mcts_core.config import TrainConfig
from mcts_core.config.built_in import OBJECTIVES
from mcts_core.engine import Sampling, Usage
from mcts_core.learning.examples import ExampleGroup, Pair, Trace
from mcts_core.learning.objectives import ppo
from mcts_core.learning.objectives.batch import Baseline
from mcts_core.modelling.packing import Completion, completions
from mcts_core.modelling.scoring import Scorer
from mcts_core.stretches import NEW_STRETCH
from tests.support.learning import row_loss
from tests.support.models import architecture
from tests.support.second_device import Constructors, Far, Operations


def moved(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        for name, weights in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(Far(weights.data)))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, Far(buffer))
    return model


def on_both(model, work):
    """What `work` gives on the CPU, and on the stand-in."""
    near, far = work(copy.deepcopy(model)), moved(model)
    with ExitStack() as stack:
        for mode in (Constructors(), Operations()):
            stack.enter_context(mode)
        return near, work(far)


def test_the_stand_in_refuses_a_tensor_of_the_cpu():
    with pytest.raises(RuntimeError, match="two devices"):
        on_both(torch.nn.Linear(2, 2), lambda layer: layer(torch.ones(2)))


@pytest.mark.parametrize("packing", [True, False])
def test_the_scorer(packing):
    batch = [Completion([5, 6, 7, 8], 2), Completion([5, 6, 9, NEW_STRETCH, 4, 3], 2, [1, 2], temperature=0.5)]

    def scored(model):
        scorer = Scorer(model, packing=packing)
        assert scorer.packed == packing
        return scorer(batch).scores.flatten().tolist()

    near, far = on_both(architecture("llama"), scored)
    assert far == pytest.approx(near, abs=1e-5)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_every_loss(objective):
    config = TrainConfig(objective=objective, nll_weight=0.1, kl_weight=0.1, teacher="any")
    traces = [Trace([], [7, 8, 9], 1.0, 2, [-5.0] * 2, [0], [1]), Trace([7], [4], 0.25, 1, [-5.0])]
    on_pairs = config.definition.on_pairs
    pairs = [Pair([7], [8, 9], [4], 0.1)] if on_pairs or objective == "tree" else []
    groups = [ExampleGroup("", [5, 6], pairs, [] if on_pairs else traces)]
    model = architecture("llama", num_labels=1)
    if objective == "reward":
        model = transformers.AutoModelForSequenceClassification.from_config(model.config)

    def loss_and_gradient(model):
        scorer = Scorer(model, critic=objective in ("ppo", "value")).train()
        scores = scorer(completions(groups), 3 * (objective == "distill"))
        other = scores.scores.detach() * 0.9
        baseline = Baseline(other, candidates=scores.candidates)
        if objective == "distill":
            baseline.candidate_scores = scores.candidate_scores.detach() * 0.9
        if objective == "ppo":
            ppo.estimate_advantages(groups, scores._replace(values=other), baseline, config.narrowed_to(ppo.Settings))
        loss = row_loss(groups, scores, baseline, config)["loss"]
        loss.backward()
        return [loss.tolist(), model.get_input_embeddings().weight.grad.norm().tolist()]

    near, far = on_both(model, loss_and_gradient)
    assert far == pytest.approx(near, rel=1e-4) and near[1] > 0


@pytest.mark.parametrize("path", ["fast", "slow"])
def test_the_embedded_engine(path):
    limits = SimpleNamespace(cache_mb=16, batch_mb=64, batch_tokens=64, max_requests=4)

    def finish_of(tokens, draw):
        return "length" if len(tokens) == draw.max_tokens else None

    def sampled(model):
        with torch.inference_mode():
            is_fast = path == "fast"
            batcher = (Batcher if is_fast else Cohorts)(
                Runner(model, 1 << 26) if is_fast else model, limits, Usage(), finish_of
            )
        draws = [Sampling(0, 5, 0, alternatives=2), Sampling(1, 5, 0.7, top_k=9), Sampling(2, 5, 1, top_p=0.9)]
        requests = [Request(list(range(5, 30 + n)), draw) for n, draw in enumerate(draws * 2)]
        requests.append(Request([5, 6, 7], targets=[7, 8], outputs=2))
        batcher.waiting.extend(requests)
        while batcher.waiting or batcher.running:
            batcher.step()
        return [request.new for request in requests], [each for request in requests for each in request.logprobs]

    near, far = on_both(architecture("llama"), sampled)
    assert far[0] == near[0] and far[1] == pytest.approx(near[1], abs=1e-4) and len(near[1]) == 32
