"""Real DeepSpeed processes."""

import asyncio
import math
import os
import shutil
from dataclasses import replace
from itertools import count

import psutil
import pytest
import torch
from safetensors.torch import load_file

from infra import models
from infra.engines.embedded.engine import EmbeddedEngine
from infra.trainer import launch
from infra.trainer.job import Job
from infra.trainer.learner import train_once
from infra.trainer.validation import Best
from mcts_core import records
from mcts_core.config import EngineConfig, TrainConfig, TrainerConfig
from mcts_core.errors import FinalError, TrainerError, UserError
from mcts_core.learning.examples import ExampleGroup, Pair, Trace
from mcts_core.learning.schedule import movement
from tests.support.families import as_published, with_vision_tower
from tests.support.models import architecture, plain_logprobs, saved, weight_gap
from tests.support.services import wait_for

pytestmark = pytest.mark.slow
PAIRS = [ExampleGroup(str(n), [0, 10 + n], [Pair([], [*range(20, 25 + 3 * n), 1], [30 + n, 31, 1])]) for n in range(3)]
TRACES = [
    ExampleGroup(str(n), [0, 10 + n], traces=[Trace([], [20, 21 + n, 1], n % 2, 1, [-5.5] * 3)]) for n in range(3)
]


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return saved(architecture("llama", tie_word_embeddings=True), tiny, tmp_path_factory.mktemp("tied"))


@pytest.fixture(scope="module")
def train(model, tmp_path_factory):
    numbers, root = count(), tmp_path_factory.mktemp("jobs")

    def train(bundles=PAIRS, trainer=None, job=None, on_event=lambda _: None, **settings):
        work = root / str(next(numbers))
        records.write_lines(work / "examples.jsonl", bundles)
        config = TrainConfig(
            **{
                "objective": "dpo",
                "epochs": 4,
                "schedule": "cosine",
                "warmup_updates": 0,
                "learning_rate": 1e-3,
                "max_grad_norm": 0.5,
            }
            | settings
        )
        hardware = TrainerConfig(**{"precision": "float32", "row_tokens": 8, "logit_chunk": 6} | (trainer or {}))
        made = replace(Job(config, hardware, 0, work, model, work / "examples.jsonl", model), **job or {})
        return made.output, train_once(made, on_event)

    return train


@pytest.fixture(scope="module")
def alone(train):
    return train(trainer={"checkpoint_every": 2})


def test_training_starts_at_ln_2_learns_and_saves_what_it_probed(alone, model):
    output, result = alone
    assert result.curve[0]["loss"] == pytest.approx(math.log(2)) and result.curve[-1]["loss"] < 0.6 and result.packed
    tokens = result.probe.tokens
    assert plain_logprobs(output / "model", tokens[:1], tokens[1:]) == pytest.approx(result.probe.logprobs, abs=1e-4)
    assert weight_gap(output / "model", model) > 1e-3


@pytest.mark.parametrize(
    "layout",
    [
        {"zero": 0},
        {"zero": 1},
        {"zero": 2, "offload_optimizer": True},
        {"zero": 2},
        {"zero": 3, "gradient_checkpointing": True},
    ],
    ids=str,
)
def test_pitfall_13_three_pairs_on_two_ranks_give_the_weights_of_one(train, alone, layout):
    output, _ = train(trainer={"ranks": 2} | layout)
    assert weight_gap(output / "model", alone[0] / "model") < 5e-5


def test_pitfall_13_one_pair_on_two_ranks(train):
    outputs = [train(PAIRS[:1], trainer)[0] / "model" for trainer in ({"packing": False}, {"ranks": 2, "zero": 3})]
    assert weight_gap(*outputs) < 5e-5


def test_ppo_on_two_ranks_gives_the_weights_of_one(train):
    outputs = [train(TRACES, trainer, objective="ppo")[0] for trainer in ({}, {"ranks": 2, "zero": 3})]
    assert (
        weight_gap(*(output / "model" for output in outputs)) < 5e-5
        and (outputs[1] / "critic/weights.safetensors").exists()
    )


def test_a_hostfile_goes_through_deepspeeds_launcher(train, alone, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MCTS_DPO_RENDEZVOUS", (tmp_path / "rendezvous").as_uri())
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    arguments = ["--no_ssh_check", "--master_addr", "127.0.0.1"]
    output, _ = train(trainer={"hostfile": str(tmp_path / "hosts"), "launcher_arguments": arguments, "zero": 2})
    assert weight_gap(output / "model", alone[0] / "model") < 5e-5


def test_a_checkpoint_and_a_second_round_each_continue_exactly(train, alone):
    resumed, result = train(job={"checkpoint": alone[0].parent / "checkpoint-2"})
    assert weight_gap(resumed / "model", alone[0] / "model") == 0 and result.curve == alone[1].curve
    first, _ = train(epochs=2)
    second, _ = train(epochs=2, job={"model": first / "model", "state": first / "state", "first_update": 2})
    assert weight_gap(second / "model", alone[0] / "model") < 1e-6


@pytest.mark.parametrize("layout", [{"zero": 0}, {"zero": 3, "ranks": 2, "offload_optimizer": True}], ids=str)
def test_bfloat16_follows_float32(train, alone, layout):
    _, result = train(trainer={"precision": "bfloat16"} | layout)
    assert result.curve[-1]["loss"] == pytest.approx(alone[1].curve[-1]["loss"], abs=0.03) and not result.probe.exact


def test_lora_is_merged_for_serving_and_continues_next_round(train):
    first, one = train(trainer={"ranks": 2, "zero": 3}, lora={"rank": 4})
    second, two = train(job={"adapter": first / "adapter"}, lora={"rank": 4})
    assert (
        two.probe.previous == pytest.approx(one.probe.logprobs, abs=1e-4)
        and two.curve[-1]["loss"] < one.curve[-1]["loss"] < 0.69
    )
    states = [torch.load(file, weights_only=False) for file in (second / "state").rglob("*model_states.pt")]
    assert states and all("lora" in name for state in states for name in state["module"])
    tokens = two.probe.tokens
    assert plain_logprobs(second / "model", tokens[:1], tokens[1:]) == pytest.approx(two.probe.logprobs, abs=1e-4)


def fork_servers():
    children = psutil.Process().children()
    return [
        child.children()[0]
        for child in children
        if child.status() != "zombie" and "infra.processes.fork_server" in child.cmdline()
    ]


def test_jobs_share_one_server_and_a_killed_rank_or_server_costs_one_attempt(train, alone):
    train()
    [server] = fork_servers()

    def killing(victims):
        return lambda event: event["done"] == 1 and [victim.kill() for victim in victims()]

    with pytest.raises(TrainerError, match="was killed"):
        train(epochs=10_000, on_event=killing(server.children))
    assert weight_gap(train()[0] / "model", alone[0] / "model") == 0 and fork_servers() == [server]
    ranks = []
    with pytest.raises(TrainerError, match="was killed"):
        train(epochs=10_000, on_event=killing(lambda: ranks.extend(server.children()) or [server]))
    wait_for(lambda: ranks and not any(rank.is_running() and rank.status() != "zombie" for rank in ranks), 20)
    assert weight_gap(train()[0] / "model", alone[0] / "model") == 0


def test_a_fork_that_cannot_use_cuda_trains_in_a_new_interpreter(train, alone, tmp_path, monkeypatch):
    (tmp_path / "spoilt.py").write_text(
        "import pathlib, torch\n"
        "def fail():\n"
        f"    pathlib.Path({str(tmp_path / 'tried')!r}).touch()\n"
        "    raise RuntimeError('Cannot re-initialize CUDA in forked subprocess')\n"
        "import infra.trainer.rank\n"
        "torch.cuda.device_count, torch.cuda.init = lambda: 1, fail\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(launch, "PRELOADED", "spoilt")
    monkeypatch.setattr(launch, "_idle", [])
    output, _ = train()
    launch.shut_down()
    assert (tmp_path / "tried").exists() and weight_gap(output / "model", alone[0] / "model") == 0


@pytest.fixture
def short_of_memory(tmp_path, monkeypatch):
    """From the third update on, a rank cannot run a row of more positions than the file that this returns says."""
    (tmp_path / "cramped.py").write_text(
        "import pathlib, torch\n"
        "from infra.trainer import worker\n"
        "from mcts_core.modelling.packing import cost\n"
        "update = worker.Trainer._update\n"
        "def limited(self, engine, number, batch, rate):\n"
        f"    limit = int(pathlib.Path({str(tmp_path / 'limit')!r}).read_text())\n"
        "    if len(self.curve) > 1 and any(sum(map(cost, row)) > limit for row in batch.rows):\n"
        "        raise torch.OutOfMemoryError\n"
        "    return update(self, engine, number, batch, rate)\n"
        "worker.Trainer._update = limited\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(launch, "PRELOADED", "cramped")
    monkeypatch.setattr(launch, "_idle", [])
    yield tmp_path / "limit"
    launch.shut_down()


def test_out_of_memory_shrinks_the_rows_and_changes_no_weight(train, short_of_memory):
    tree = [ExampleGroup("", [0, 9], [Pair([], [*range(20 + n, 60 + n)], [90 + n, 1]) for n in range(4)]), *PAIRS]
    results = []
    for limit in (1000, 100):
        short_of_memory.write_text(str(limit))
        results.append(train(tree, {"row_tokens": 256}))
    (roomy, _), (cramped, result) = results
    assert result.lightened == 2 and weight_gap(roomy / "model", cramped / "model") < 5e-5
    short_of_memory.write_text("10")
    with pytest.raises(FinalError, match=r"even with one example.*trainer.zero"):
        train(tree, {"row_tokens": 64})


@pytest.mark.parametrize("layout", [{}, {"ranks": 2, "zero": 3}], ids=str)
def test_a_reference_of_its_own_and_a_vision_tower_that_text_leaves_alone(train, tiny, tmp_path, layout):
    start = as_published(saved(with_vision_tower("gemma3"), tiny, tmp_path / "start"))
    reference = shutil.copytree(start, tmp_path / "reference")
    output, result = train(trainer=layout, job={"model": start, "reference": reference})
    before, after = (load_file(folder / "model.safetensors") for folder in (start, output / "model"))
    changed = {name for name in before if not before[name].equal(after[name])}
    assert before.keys() == after.keys() and changed == {name for name in before if "language_model" in name}
    assert result.curve[0]["loss"] == pytest.approx(math.log(2)) and result.curve[-1]["loss"] < 0.6


def test_a_wide_model_on_the_fast_linear_layers_trains_alike_under_zero_3(train, tiny, tmp_path):
    wide = saved(architecture("llama", hidden_size=256, intermediate_size=320), tiny, tmp_path)
    layouts = ({}, {"ranks": 2, "zero": 3, "gradient_checkpointing": True})
    one, two = (train(trainer=layout, job={"model": wide, "reference": wide})[1].curve for layout in layouts)
    assert [figures["loss"] for figures in two] == pytest.approx([figures["loss"] for figures in one], abs=1e-4)
    assert one[-1]["loss"] < 0.3


@pytest.mark.parametrize("layout", [{}, {"zero": 1}, {"zero": 3}], ids=str)
def test_new_settings_for_the_optimizer_take_effect_on_a_carried_state(train, layout):
    first, _ = train(trainer=layout, epochs=1)
    carried = {"trainer": layout, "epochs": 1, "job": {"model": first / "model", "state": first / "state"}}
    plain = train(**carried)[0] / "model"
    for change in ({"weight_decay": 5}, {"adam_betas": (0.1, 0.2)}, {"max_grad_norm": 1e-3}):
        assert weight_gap(train(**carried, **change)[0] / "model", plain) > 1e-5, change


@pytest.fixture(scope="module")
def in_bfloat16(tiny, tmp_path_factory):
    model = architecture("llama", hidden_size=128, intermediate_size=256).bfloat16()
    return saved(model, tiny, tmp_path_factory.mktemp("half"))


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ({}, {}),
        ({}, {"zero": 2, "ranks": 2}),
        ({}, {"zero": 3, "ranks": 2, "offload_optimizer": True}),
        ({"job": {"average_updates": 2}}, {}),
        ({"learning_rate": 1e-4, "lora": {"rank": 8, "alpha": 8}}, {}),
    ],
    ids=["all weights", "ZeRO-2", "ZeRO-3", "averaged", "lora"],
)
def test_small_updates_survive_in_a_model_that_is_saved_in_bfloat16(train, in_bfloat16, settings, layout):
    job = settings.get("job", {}) | {"model": in_bfloat16, "reference": None}
    given = {"objective": "sft", "learning_rate": 1e-5, "keep_optimizer": False} | settings | {"job": job}
    folders = [train(TRACES, trainer, **given)[0] / "model" for trainer in ({}, {"precision": "bfloat16"} | layout)]
    before, exact, rounded = (load_file(folder / "model.safetensors") for folder in (in_bfloat16, *folders))
    true, kept = (
        torch.cat([(w[name].float() - before[name].float()).flatten() for name in before]) for w in (exact, rounded)
    )
    assert float(true @ kept / (true @ true)) == pytest.approx(1, abs=0.15)
    assert {tensor.dtype for tensor in rounded.values()} == {torch.bfloat16}


def test_in_bfloat16_the_model_that_is_trained_and_probed_is_the_one_that_is_saved(train, in_bfloat16):
    half, given = {"precision": "bfloat16"}, {"objective": "sft", "learning_rate": 1e-5}
    output, trained = train(TRACES, half, {"model": in_bfloat16, "reference": None}, **given)
    _, loaded = train(TRACES, half, {"model": output / "model", "reference": None}, **given)
    assert trained.probe.previous != trained.probe.logprobs == loaded.probe.previous


def test_a_round_that_goes_too_far_is_measured_and_braked_alike_on_every_rank(train, model):
    steered = {"objective": "sft", "learning_rate": None, "schedule": "constant", "job": {"own_samples": True}}
    right = [ExampleGroup(str(n), [0, 10 + n], traces=[Trace([], [20, 21 + n, 1])]) for n in range(3)]
    output, free = train(right, movement=100, **steered)
    watched = [(bundle.prompt, bundle.traces[0].tokens) for bundle in right]
    before, after = ([p for each in watched for p in plain_logprobs(m, *each)] for m in (model, output / "model"))
    assert free.movement == pytest.approx(movement(before, after), rel=1e-3)
    for layout in ({}, {"ranks": 2, "zero": 3}):
        _, braked = train(right, layout, movement=1e-6, **steered)
        rates = [figures["learning_rate"] / free.peak_rate for figures in braked.curve]
        assert rates == pytest.approx([1, 1, 0.25, 0.25]) and braked.movement < free.movement


def test_a_non_finite_loss_is_named(train):
    with pytest.raises(FinalError, match=r"non-finite.*train.learning_rate"):
        train(learning_rate=1e30, max_grad_norm=0)


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("objective", ["grpo", "ppo"])
def test_a_policy_gradient_is_that_of_the_temperature_that_sampled(train, model, objective, packing):
    answers = {(20, 21, 1): 1.0, (20, 22, 1): -1.0}
    traces = [Trace([], [*ids], gain, 1, plain_logprobs(model, [0, 9], [*ids])) for ids, gain in answers.items()]
    settings = {"objective": objective, "epochs": 1, "max_grad_norm": 99, "ratio_clip": 0.01, "kl_weight": 0}
    _, result = train([ExampleGroup("", [0, 9], traces=traces)], {"packing": packing}, {"temperature": 0.5}, **settings)

    plain = models.load_model(model, "float32")
    logits = [plain(torch.tensor([[0, 9, *ids]])).logits[0, 1:-1] for ids in answers]
    means = [(each / 0.5).log_softmax(-1)[range(3), ids].mean() for each, ids in zip(logits, answers, strict=True)]
    [first] = result.curve
    assert first["clipped_share"] == 0 and first["logprob"] == pytest.approx(sum(means).item() / 2, abs=1e-4)
    if objective == "grpo":
        ((means[1] - means[0]) / 2).backward()
        norm = torch.cat([weight.grad.flatten() for weight in plain.parameters()]).norm()
        assert first["gradient_norm"] == pytest.approx(float(norm), rel=1e-3)


@pytest.mark.parametrize("layout", [{}, {"zero": 3, "ranks": 2}], ids=["alone", "ZeRO-3"])
def test_an_average_over_rounds_is_served_while_training_goes_on_from_the_latest_weights(train, layout):
    def two_rounds(*shares):
        first, _ = train(TRACES, layout, {"reference": None, "round_share": shares[0]}, objective="sft")
        later = {"model": first / "model", "state": first / "state", "reference": None, "round_share": shares[1]}
        second, result = train(TRACES, layout, later, objective="sft")
        tokens = result.probe.tokens
        assert plain_logprobs(second / "model", tokens[:1], tokens[1:]) == pytest.approx(
            result.probe.logprobs, abs=1e-4
        )
        return [load_file(output / "model/model.safetensors") for output in (first, second)]

    (one, two), (_, averaged) = two_rounds(None, None), two_rounds(1, 0.25)
    assert max(float((two[name] - one[name]).abs().max()) for name in one) > 1e-3
    for name, mean in averaged.items():
        assert torch.allclose(mean, 0.75 * one[name] + 0.25 * two[name], atol=1e-6)


def test_of_all_checks_the_best_is_kept_and_two_without_a_gain_end_the_search():
    best, weights = Best(), {"w": torch.zeros(1)}
    ended = []
    for update, score in enumerate([0.1, 0.05, 0.3, 0.3, 0.2]):
        best.note([score], update, weights)
        weights["w"] += 1  # as training does, in place
        ended.append(best.is_behind_us)
    assert (best.update, float(best.weights["w"]), ended) == (3, 3, [False] * 4 + [True])


def test_a_check_does_not_win_by_having_answers_left_out():
    best = Best()
    best.note([1, 1, 0, 0], 1, {})
    best.note([1, 0, None, None], 2, {})
    assert best.update == 1
    best.note([1, None, None, None], 3, {})
    assert best.is_behind_us


def test_a_model_is_loaded_without_kernels_from_the_hub(model):
    """On a GPU they would be fetched, and a machine with no network would fail."""
    assert not models.load_model(model, "float32").use_kernels


def test_a_gpu_that_torch_cannot_use_stops_the_trainer_and_the_engine(train, model, monkeypatch, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("torch can use this machine's GPU")
    engine = EmbeddedEngine(EngineConfig())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert shutil.which("nvidia-smi") or models.default_device().type == "cpu"  # the variable alone is no GPU
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 580")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(UserError, match=r"has a GPU, but torch .* CUDA_VISIBLE_DEVICES= to use the CPU"):
        train()
    with pytest.raises(UserError, match="has a GPU, but torch"):
        asyncio.run(engine.load_weights(model))
