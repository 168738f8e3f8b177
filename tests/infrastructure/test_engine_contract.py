"""What every engine must do. SGLang is a real server."""

import asyncio
import math
import shutil
from collections import Counter

import pytest
from safetensors.torch import load_file, save_file

from infra import models
from infra.engines import create_engine
from infra.machine.devices import Machine
from infra.machine.placement import Placement
from mcts_core.config import Config, EngineConfig
from mcts_core.engine import Probe, Sampling, together
from mcts_core.errors import EngineError
from tests.support.models import plain_logprobs

PREFIX = [0, *range(40, 70)]


@pytest.fixture(params=["embedded", pytest.param("sglang", marks=pytest.mark.slow)])
def served(request, tiny):
    urls = [request.getfixturevalue("sglang_url")] if request.param == "sglang" else []
    config = Config(model=str(tiny), engine=EngineConfig(kind=request.param, urls=urls, precision="float32"))
    engine = create_engine(Placement(config, Machine.here(), tiny))
    with asyncio.Runner() as runner:
        runner.run(engine.load_weights(tiny))
        yield engine, runner.run
        runner.run(engine.close())


def probe_of(folder):
    return Probe(PREFIX, plain_logprobs(folder, PREFIX[:1], PREFIX[1:]))


@pytest.mark.parametrize("temperature", [0, 0.5, 1])
def test_logprobs_are_the_models_own_whatever_the_temperature(served, tiny, temperature):
    engine, wait = served
    for sample in wait(engine.sample(PREFIX, [Sampling(seed, 12, temperature, top_k=20) for seed in range(3)])):
        assert sample.logprobs == pytest.approx(plain_logprobs(tiny, PREFIX, sample.tokens), abs=1e-4)
        assert sample.finish == "eos" or (sample.finish, len(sample.tokens)) == ("length", 12)


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_alternatives_are_the_likeliest_tokens_at_each_position(served, temperature):
    engine, wait = served
    asked, plain = wait(engine.sample(PREFIX, [Sampling(1, 4, temperature, alternatives=n) for n in (3, 0)]))
    assert len(asked.alternatives) == len(asked.tokens) and plain.alternatives == [] and plain.tokens == asked.tokens
    for place, alternatives in enumerate(asked.alternatives):
        logprobs = wait(engine.score_next(PREFIX + asked.tokens[:place], list(range(258))))
        likeliest = sorted(range(258), key=lambda token: -logprobs[token])[:3]
        assert alternatives == [(token, pytest.approx(logprobs[token], abs=1e-4)) for token in likeliest]


def test_scoring(served, tiny):
    engine, wait = served
    assert wait(engine.score(PREFIX, [5, 6, 7])) == pytest.approx(plain_logprobs(tiny, PREFIX, [5, 6, 7]), abs=1e-4)
    expected = [plain_logprobs(tiny, PREFIX, [token])[0] for token in (9, 4)]
    assert wait(engine.score_next(PREFIX, [9, 4])) == pytest.approx(expected, abs=1e-4)
    assert engine.usage.cached >= len(PREFIX) - 1


def test_a_seed_gives_the_same_sample_alone_and_in_a_batch(served):
    engine, wait = served
    requests = [(PREFIX[: 5 + seed], [Sampling(seed, 6 + seed)]) for seed in range(8)]
    alone = [wait(engine.sample(*request))[0].tokens for request in requests]
    assert [samples[0].tokens for samples in wait(together(engine.sample(*request) for request in requests))] == alone
    assert len({tuple(s.tokens) for s in wait(engine.sample(PREFIX, [Sampling(seed, 8) for seed in range(6)]))}) == 6


def test_samples_follow_the_truncated_distribution(served):
    engine, wait = served
    logprobs = wait(engine.score_next(PREFIX, list(range(258))))
    top = sorted(range(258), key=lambda token: -logprobs[token])[:3]
    drawn = Counter(
        s.tokens[0] for s in wait(engine.sample(PREFIX, [Sampling(seed, 1, 0.3, top_k=3) for seed in range(400)]))
    )
    weights = [math.exp(logprobs[token] / 0.3) for token in top]
    assert set(drawn) <= set(top) and [drawn[t] / 400 for t in top] == pytest.approx(
        [w / sum(weights) for w in weights], abs=0.08
    )
    narrow = wait(engine.sample(PREFIX, [Sampling(1, 1, top_p=0.001), Sampling(2, 1, temperature=0)]))
    assert [sample.tokens for sample in narrow] == [top[:1]] * 2


def test_a_sample_ends_with_its_stop_string_or_its_one_eos(served, prompter):
    engine, wait = served
    samples = wait(engine.sample(PREFIX, [Sampling(seed, 150, stop=("e", "\n")) for seed in range(24)]))
    assert {"eos", "stop"} <= {sample.finish for sample in samples}
    for sample in samples:
        text = prompter.decode(sample.tokens)
        assert len(sample.tokens) == len(sample.logprobs) and sample.tokens.count(prompter.eos) == (
            sample.finish == "eos"
        )
        assert sum(map(text.count, "e\n")) == text.endswith(("e", "\n")) == (sample.finish == "stop")


def test_pitfall_14_the_cache_does_not_outlive_the_weights(served, other_tiny):
    engine, wait = served
    wait(engine.sample(PREFIX, [Sampling(0, 8, 0)]))
    wait(engine.release())
    wait(engine.load_weights(other_tiny, probe_of(other_tiny)))
    [sample] = wait(engine.sample(PREFIX, [Sampling(0, 8, 0)]))
    assert sample.logprobs == pytest.approx(plain_logprobs(other_tiny, PREFIX, sample.tokens), abs=1e-4)


def test_pitfall_15_a_reload_that_changes_nothing_fails(served, other_tiny, tmp_path):
    engine, wait = served
    folder = shutil.copytree(other_tiny, tmp_path / "prefixed")
    tensors = {f"module.{name}": tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(EngineError, match=r"does not serve the weights|lacks \d+ of its model's tensors"):
        wait(engine.load_weights(folder, probe_of(other_tiny)))


def test_an_update_smaller_than_the_tolerance_is_still_proved(served, tiny):
    engine, wait = served
    before = probe_of(tiny).logprobs
    with pytest.raises(EngineError, match="match the previous weights"):
        wait(engine.load_weights(tiny, Probe(PREFIX, [logprob + 5e-4 for logprob in before], before)))


def test_a_lost_update_is_seen_though_the_trainers_rounding_is_far_larger(served, tiny, other_tiny):
    """As in bfloat16, where the trainer and the engine differ by 0.04 on the same weights."""
    engine, wait = served

    def after_a_small_update(folder):
        rounded = [logprob + 0.04 * (-1) ** place for place, logprob in enumerate(probe_of(folder).logprobs)]
        return Probe(PREFIX, [logprob + 0.002 for logprob in rounded], rounded, exact=False)

    with pytest.raises(EngineError, match="match the previous weights"):
        wait(engine.load_weights(tiny, after_a_small_update(tiny)))
    for folder, probe in [(other_tiny, after_a_small_update(other_tiny)), (tiny, None)] * 2:
        wait(engine.load_weights(folder, probe))


def test_the_embedded_engine_keeps_small_updates_of_a_float32_trainer_in_bfloat16(tiny, tmp_path):
    before = {name: tensor.bfloat16().float() for name, tensor in load_file(tiny / "model.safetensors").items()}
    growth = 2**-10  # under half the gap between any two bfloat16 neighbours
    folder = shutil.copytree(tiny, tmp_path / "trained")
    after = {name: tensor * (1 + growth) for name, tensor in before.items()}
    save_file(after, folder / "model.safetensors", {"format": "pt"})
    config = Config(model=str(tiny), engine=EngineConfig(kind="embedded", precision="bfloat16"))
    engine = create_engine(Placement(config, Machine.here(), tiny))
    with asyncio.Runner() as runner:
        runner.run(engine.load_weights(folder, probe_of(folder)))
        served = engine.batcher.model.get_input_embeddings().weight.detach().cpu().double()
        runner.run(engine.close())
    ratio = served / before["model.embed_tokens.weight"]
    assert float(ratio.mean()) - 1 == pytest.approx(growth, rel=0.2)


def test_an_id_outside_the_vocabulary_is_refused_and_the_engine_lives(served, tiny):
    engine, wait = served
    with pytest.raises(ValueError, match="ids from 0 to 257"):
        wait(engine.sample([0, models.read_config(tiny)["vocab_size"]], [Sampling(0, 1)]))
    assert wait(engine.sample(PREFIX, [Sampling(0, 1)]))[0].tokens
