"""A run and its forks under one registered name, and what is exported."""

import json

import mlflow
import peft
import pytest
import torch
import yaml

from flows.publishing.mirror import mirror
from flows.recipes.configuring import load_config
from infra import models
from infra.runs.record import RunRecord
from infra.runs.resolving import model_of
from infra.runs.views.compare import over_seeds, sweep_verdict
from infra.tracking.client import local_uri
from mcts_core.engine import Sample
from tests.support.runs import do, opened
from tests.support.stand_ins import BASE, METHODS, ScriptedModel, advance

pytestmark = pytest.mark.slow


@pytest.fixture
def run_solving(stand_ins, monkeypatch, tmp_path):
    """Makes a run whose every trained round solves so many tenths of the held-out problems."""
    sample, seen = ScriptedModel.sample, []

    def make(name, tenths, *more, **fork):
        if not fork:  # a fork has its parent's round 0
            seen.clear()

        async def solving(engine, prefix, draws, *, affinity=""):
            seen.append(engine.weights)
            if draws[0].alternatives:
                return await sample(engine, prefix, draws)
            question = engine.tokenizer.decode(prefix).removeprefix("<s>").strip()
            total = sum(map(int, question.replace("-", "+-").split("+")))
            is_right = engine.weights != seen[0] and sum(prefix) % 10 < tenths
            return [
                Sample(tokens := [*engine._encode(f"####{total if is_right else -99}"), 1], [-0.1] * len(tokens), "eos")
            ]

        monkeypatch.setattr(ScriptedModel, "sample", solving)
        sizes = ["data.train.count=300", "data.validation_size=40", "data.test_size=40"]
        return advance(tmp_path / name, load_config("smoke", [*BASE, *METHODS["repair"], *sizes, *more]), **fork)

    return make


def test_the_alias_of_a_shared_name_goes_to_the_best_run_or_the_latest_pin(run_solving, cli):
    client, shared = mlflow.MlflowClient(local_uri(), local_uri()), ["tracking={enabled: true, model_name: shared}"]

    def champion(*mirrored):
        for record in mirrored:
            mirror(record, "FINISHED")
        tags = client.get_model_version_by_alias("shared", "champion").tags
        return tags["run"].rpartition("/")[2], int(tags["round"])

    parent = run_solving("parent", 5, *shared)
    assert champion(parent) == ("parent", 1)
    worse, better = (
        run_solving(name, tenths, *shared, f"train.epochs={tenths}", parent=parent, number=1)
        for name, tenths in (("worse", 3), ("better", 9))
    )
    assert champion(worse) == ("parent", 1) and champion(better, parent, worse) == ("better", 1)
    assert champion(run_solving("other", 10, *shared, "data.seed=1")) == ("better", 1)
    cli("champion", f"{worse.address}@1")
    assert champion(better, parent) == ("worse", 1)
    cli("champion", worse.address, "--auto")
    assert champion(better) == ("better", 1) and len(client.search_model_versions("name = 'shared'")) == 8

    [child] = client.search_runs(
        [client.get_experiment_by_name("mcts-dpo").experiment_id], "run_name = 'better round 1'"
    )
    table = json.loads(mlflow.artifacts.load_text(f"{child.info.artifact_uri}/trained_on.json"))
    assert len(table["data"]) == better.summary(1, "pairs")["traces"] > 0 and "trained_on" in table["columns"]


def test_a_sweep_ends_in_a_verdict_and_equal_seeds_still_have_an_interval(run_solving):
    low, high = (
        [run_solving(f"{tenths}-{seed}", tenths, f"train.epochs={seed}") for seed in (1, 2)] for tenths in (2, 9)
    )
    assert sweep_verdict({"low": low, "high": high}).startswith("high is better than low on test: +")
    assert sweep_verdict({"one": high[:1], "two": high[1:]}).startswith("Cannot tell")
    estimate = over_seeds(low)["best"]["test"]
    assert estimate["low"] + 0.03 < estimate["mean"] < estimate["high"] - 0.03
    assert over_seeds([run_solving("none", 0)])["best_rounds"] == [0]


@pytest.mark.parametrize("warm", [0, 8])
def test_an_adapter_is_saved_alone_and_exported_with_the_licence_and_a_card(smoke, tmp_path, cli, warm):
    cli("export", f"{smoke.address}@0", "--model", base := tmp_path / "base")
    (base / "LICENSE").write_text("Do as you like.")
    (base / "README.md").write_text("---\nlicense: mit\n---\nA model.")
    settings = [f"model={base}", f"warm_start.problems={warm}", "train.lora.rank=4", "train.learning_rate=1e-2"]
    settings += ["data.train.count=200", "search.problems=12", "train.objective=sft", "train.sft_source=solutions"]
    with opened(tmp_path / "run", *settings) as run:
        do(run, 0, "prepare", "train")
        do(run, 1, "pairs", "train")
    record = RunRecord(str(tmp_path / "run"))
    assert not record.require(1, "save").has("model") and record.model_address(1, "adapter")
    cli("export", f"{record.address}@1", "--adapter", adapter := tmp_path / "adapter", "--model", tmp_path / "model")
    ids = torch.tensor([[0, 20, 21, 22]])
    adapted, merged = (
        peft.AutoPeftModelForCausalLM.from_pretrained(adapter),
        models.load_model(tmp_path / "model", "float32"),
    )
    before = models.load_model(model_of(record, 0), "float32")(ids).logits
    assert torch.allclose(adapted(ids).logits, merged(ids).logits, atol=1e-4)
    assert not torch.allclose(before, merged(ids).logits, atol=1e-2)
    for folder in (adapter, tmp_path / "model"):
        card = (folder / "README.md").read_text()
        assert (folder / "LICENSE").read_text() == "Do as you like." and str(tmp_path) not in card
        assert yaml.safe_load(card.split("---")[1])["license"] == "mit" and "round 1" in card
    assert "no adapter" in cli("export", smoke.address, "--adapter", tmp_path / "none", code=2).err
