import asyncio
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from infra.engines.embedded.engine import EmbeddedEngine
from infra.engines.embedded.prefix_cache import PrefixCache
from mcts_core.config import EngineConfig
from mcts_core.engine import Sampling, together
from tests.support.models import architecture, plain_logprobs, saved


def sample_all(folder, prefixes, **settings):
    async def work():
        engine = EmbeddedEngine(EngineConfig(precision="float32", **settings))
        await engine.load_weights(folder)
        draws = [[Sampling(2 * n, 3 + n % 9), Sampling(2 * n + 1, 5)] for n in range(len(prefixes))]
        samples = await together(engine.sample(*request) for request in zip(prefixes, draws, strict=True))
        positions = engine.batcher.runner.positions_run
        await engine.close()
        return samples, positions

    return asyncio.run(work())


RNG = random.Random(0)
PREFIXES = [[*range(2, 50), *RNG.sample(range(50, 250), RNG.randint(1, 90))] for _ in range(20)]


def test_a_model_wide_enough_for_the_fused_layers_matches_a_plain_forward_pass(tiny, tmp_path):
    model = architecture("llama", hidden_size=256, intermediate_size=256)
    samples, _ = sample_all(saved(model, tiny, tmp_path), PREFIXES)
    for prefix, (sample, _) in zip(PREFIXES, samples, strict=True):
        assert sample.logprobs == pytest.approx(plain_logprobs(model, prefix, sample.tokens), abs=1e-3)


def test_shared_prefixes_run_once_and_budgets_change_no_sample(tiny):
    samples, positions = sample_all(tiny, PREFIXES)
    sampled = sum(len(sample.tokens) for pair in samples for sample in pair)
    assert positions <= 48 + sum(len(prefix) - 48 for prefix in PREFIXES) + sampled
    starved, more = sample_all(tiny, PREFIXES, cache_mb=0, batch_mb=1, batch_tokens=16, max_requests=7)
    assert [[s.tokens for s in pair] for pair in starved] == [
        [s.tokens for s in pair] for pair in samples
    ] and more > 2 * positions


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), max_size=25), st.integers(0, 200))
def test_the_cache_keeps_its_budget_and_returns_only_true_states(sequences, budget):
    def states(tokens):
        return torch.tensor([[float(hash(tuple(tokens[: n + 1])) % 9973)] for n in range(len(tokens))])

    cache = PrefixCache(budget)
    for tokens in sequences:
        known = cache.restore(tokens, into := torch.zeros(len(tokens), 1))
        assert torch.equal(into[:known], states(tokens)[:known])
        cache.add(tokens, states(tokens))
        assert cache.used_bytes <= budget and (4 * len(tokens) > budget or cache.known(tokens) == len(tokens))
