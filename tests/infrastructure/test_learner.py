"""Real DeepSpeed ranks that live through several rounds."""

from contextlib import closing
from dataclasses import replace

import pytest
from safetensors.torch import load_file

from infra.trainer.job import ADAPTER_FILE, MODEL_FILE, Job
from infra.trainer.learner import Learner, train_once
from infra.trainer.memory_file import folder_in_memory
from mcts_core import records
from mcts_core.config import TrainConfig, TrainerConfig
from mcts_core.learning.examples import ExampleGroup, Trace
from tests.infrastructure.test_trainer import PAIRS, TRACES, model  # noqa: F401
from tests.support.models import weight_gap

pytestmark = pytest.mark.slow
CASES = {
    "a fixed reference": ({}, {}),
    "bfloat16": ({"precision": "bfloat16"}, {}),
    "ZeRO-3 on two ranks": ({"zero": 3, "ranks": 2}, {}),
    "an adapter in bfloat16": ({"precision": "bfloat16", "zero": 2}, {"lora": {"rank": 4}}),
    "a critic": ({}, {"objective": "ppo"}),
}


def job_for(work, start, before, trainer, settings, **more):
    train = TrainConfig(**{"objective": "dpo", "epochs": 2, "learning_rate": 1e-3, "warmup_updates": 0} | settings)
    records.write_lines(work / "examples.jsonl", PAIRS if train.definition.on_pairs else TRACES)
    if before:
        names = {"state": "state", "adapter": "adapter", "critic": "critic/weights.safetensors"}
        more |= {key: before / name for key, name in names.items() if (before / name).exists()}
    begin = before / "model" if before and not train.lora.rank else start
    hardware = TrainerConfig(**{"precision": "float32", "row_tokens": 8} | trainer)
    return Job(train, hardware, 0, work, begin, work / "examples.jsonl", start, own_samples=True, **more)


@pytest.mark.parametrize("case", CASES)
def test_ranks_that_live_on_give_what_new_ones_do_and_hand_over_what_they_save(model, tmp_path, case):  # noqa: F811
    trainer, settings = CASES[case]
    folder, file = ("adapter", ADAPTER_FILE) if "lora" in settings else ("model", MODEL_FILE)
    first = job_for(tmp_path / "first", model, None, trainer, settings, yields_gpus=trainer.get("zero") != 3)
    with closing(Learner()) as learner, folder_in_memory(tmp_path / "memory", file) as memory:
        learner.learn(first)
        assert not list(first.output.iterdir())  # the engine waits for no file
        learner.save()
        learner.holds = 1
        second = job_for(tmp_path / "second", model, first.output, trainer, settings, handover=memory)
        hidden = (first.output / "state").rename(tmp_path / "hidden")  # so that only living ranks can go on
        learner.learn(second, follows=1)
        handed = load_file(memory / file)
        assert not (second.output / "model").exists()
        living = learner.save()
    hidden.rename(first.output / "state")
    anew = job_for(tmp_path / "anew", model, first.output, trainer, settings)
    restored = train_once(anew)
    assert (living.curve, living.movement, living.probe) == (restored.curve, restored.movement, restored.probe)
    assert weight_gap(second.output / "model", anew.output / "model") == 0
    assert weight_gap(second.output / "model", first.output / "model") > 1e-4
    stored = load_file(second.output / folder / file)
    assert handed.keys() == stored.keys() and all(handed[name].equal(stored[name]) for name in stored)


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_an_update_of_many_rows_adds_them_all_up_in_bfloat16(model, tmp_path, zero):  # noqa: F811
    """In 8 bits of precision, a sum stops growing at 256 equal terms."""
    norms = []
    for rows in (1, 400):
        settings = {"objective": "sft", "epochs": 1, "updates": 1, "keep_optimizer": False}
        job = job_for(
            tmp_path / str(rows), model, None, {"precision": "bfloat16", "zero": zero, "row_tokens": 2}, settings
        )
        records.write_lines(
            job.examples, [ExampleGroup(str(n), [0, 10], traces=[Trace([], [20, 1])]) for n in range(rows)]
        )
        norms.append(train_once(replace(job, reference=None, own_samples=False)).curve[0]["gradient_norm"])
    assert norms[1] == pytest.approx(norms[0], rel=0.02)
