"""Whichever path a model takes, its log-probabilities are those of a plain forward pass, also beyond its window."""

import asyncio
import logging
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from infra import models
from infra.engines.embedded.engine import EmbeddedEngine
from mcts_core.config import EngineConfig
from mcts_core.engine import Sampling, together
from mcts_core.modelling import attention
from mcts_core.modelling.families import FAST_FAMILIES
from mcts_core.modelling.packing import Completion
from mcts_core.modelling.scoring import Scorer
from tests.support.families import FAMILIES, WINDOW, family
from tests.support.models import architecture, plain_logprobs, saved

RNG = random.Random(0)
TRUNK = RNG.choices(range(2, 250), k=4 * WINDOW)
# Some stay within the window, one leaves it while it is being sampled, and some begin far beyond it.
PREFIXES = [TRUNK[:length] + RNG.choices(range(2, 250), k=2) for length in (2, 11, 40, 43, 64)]


def serve(folder, work, **settings):
    async def run():
        engine = EmbeddedEngine(EngineConfig(precision="float32", **settings))
        await engine.load_weights(folder)
        result = await work(engine)
        await engine.close()
        return result

    return asyncio.run(run())


def test_every_family_on_the_fast_paths_is_tried():
    assert {model_type for model_type, _, fast in FAMILIES.values() if fast} == set(FAST_FAMILIES)


@pytest.mark.parametrize("name", FAMILIES)
def test_engine_and_trainer_equal_a_plain_forward_pass(name, tiny, tmp_path, caplog):
    model, fast = family(name), FAMILIES[name][2]
    folder = saved(model, tiny, tmp_path)

    async def work(engine):
        draws = [[Sampling(n, 7), Sampling(n, 3, 0)] for n in range(len(PREFIXES))]
        samples = await together(map(engine.sample, PREFIXES, draws))
        return samples, await engine.score(TRUNK[:5], TRUNK[5:]), await engine.score_next(TRUNK, [7, 9])

    with caplog.at_level(logging.INFO, "mcts_dpo"):
        samples, scored, candidates = serve(folder, work, batch_tokens=24)
    assert caplog.text.count("the fast path" if fast else "the slow path") == 1
    assert scored == pytest.approx(plain_logprobs(model, TRUNK[:5], TRUNK[5:]), abs=1e-3)
    assert candidates == pytest.approx([next_logprob(model, TRUNK, token) for token in (7, 9)], abs=1e-3)
    drawn = [(prefix, sample) for prefix, pair in zip(PREFIXES, samples, strict=True) for sample in pair]
    for prefix, sample in drawn:  # token by token, since under long RoPE a later token changes the earlier ones
        expected = [next_logprob(model, prefix + sample.tokens[:n], token) for n, token in enumerate(sample.tokens)]
        assert sample.logprobs == pytest.approx(expected, abs=1e-3)

    scorer = Scorer(models.load_model(folder, "float32"), logit_chunk=50).train()
    with attention.blocks_of(6000):
        scores = scorer([Completion(prefix + sample.tokens, 1) for prefix, sample in drawn]).scores
        scores.sum().backward()
    assert scorer.packed == fast and scorer.chunked
    for row, (prefix, sample) in zip(scores.tolist(), drawn, strict=True):
        expected = plain_logprobs(model, prefix[:1], prefix[1:] + sample.tokens)
        assert row[: len(expected)] == pytest.approx(expected, abs=1e-3)


def next_logprob(model, prefix, token):
    with torch.no_grad():
        return float(model(torch.tensor([prefix])).logits[0, -1].log_softmax(-1)[token])


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        dense = [
            leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
        ]
        self.elements = max([self.elements, *(leaf.numel() for leaf in dense)])
        return result


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3", "gemma2"])
def test_16000_tokens_are_trained_on_with_no_square_mask_and_no_whole_logits(model_type):
    length, vocabulary = 16_000, 4096
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": length}
    scorer, kept = Scorer(architecture(model_type, vocab_size=vocabulary, **sizes)).train(), {}

    def keep(tensor):
        kept[tensor.data_ptr()] = tensor.numel()
        return tensor

    with LargestTensor() as largest:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            scores = scorer([Completion(RNG.choices(range(vocabulary), k=length), 1)]).scores
        scores.sum().backward()
    assert largest.elements < length * vocabulary / 4 and sum(kept.values()) < length * vocabulary / 2
