"""Weights are saved now and then. Whatever is not saved comes out the same when it is trained again."""

import json
import random
from pathlib import Path

import pytest

from flows.recipes.configuring import load_config
from infra.runs.record import PUBLISHED, RunRecord
from infra.runs.resolving import model_of
from infra.runs.writing.upkeep import Survey
from infra.store.folder import FolderStore
from infra.trainer.job import MODEL_FILE
from mcts_core import UserError
from tests.support.stand_ins import BASE, METHODS, Killed, ScriptedLearner, advance, kill_at, results

pytestmark = pytest.mark.usefixtures("stand_ins")
EVERY_SAVE = ["flow.save_minutes=0", "flow.keep_models=null"]
KINDS = {
    "in turn": METHODS["repair"],
    "overlapped": [*METHODS["repair"], "search.sampling=overlapped"],
    "with setbacks": [*METHODS["sample"], "train.promotion_alpha=1"],
    "with empty rounds": [*METHODS["sample"], "search.problems=1", "search.leaves=2"],
    "with a moving reference": [*METHODS["puct"], "train.reference=moving", "search.problems=2"],
    "with a new optimizer each round": [*METHODS["repair"], "train.keep_optimizer=false"],
}


def config_of(kind, *more):
    return load_config("smoke", [*BASE, *KINDS[kind], "rounds=7", "eval.every=3", *more])


def weights(record, number):
    return (model_of(record, number) / MODEL_FILE).read_bytes()


def findings(record):
    return {name: files for name, files in results(record).items() if not name.endswith("/save")}


def models_in(record):
    return len(list(Path(record.address).glob(f"**/model/{MODEL_FILE}")))


@pytest.mark.parametrize("kind", KINDS)
def test_kills_at_any_point_end_with_the_weights_of_a_run_that_saves_every_round(tmp_path, monkeypatch, kind):
    saving, rng, kills = advance(tmp_path / "saving", config_of(kind, *EVERY_SAVE)), random.Random(kind), 0
    while True:
        with monkeypatch.context() as patch:
            kill_at(patch, rng.randrange(3, 45))
            try:
                record = advance(tmp_path / "killed", config_of(kind, "flow.keep_models=1"))
                break
            except Killed:
                kills += 1
    assert kills >= 4 and findings(record) == findings(saving)
    assert len(record.stored_rounds) <= 4 and len(record.stored_rounds) < len(saving.stored_rounds)
    assert models_in(record) == len(record.stored_rounds) + 1  # with the model from before the warm start
    assert [weights(record, number) for number in record.rounds] == [weights(saving, n) for n in saving.rounds]
    assert record.has_weights(record.best()) and record.has_weights(7)
    assert not list(Survey(record.address).verify())


def test_an_undisturbed_run_trains_each_round_once_and_saves_only_those_that_may_be_the_best(tmp_path):
    before = ScriptedLearner.jobs
    record = advance(tmp_path / "run", config_of("in turn", "flow.keep_models=null"))
    assert ScriptedLearner.jobs - before == 8
    assert record.stored_rounds == list(record.validation_scores()) == [0, 3, 6, 7]


def test_by_default_the_disk_does_not_grow_with_the_rounds(tmp_path):
    record = advance(tmp_path / "run", config_of("in turn", "rounds=10", "eval.every=1", "search.problems=3"))
    assert set(record.stored_rounds) == {0, record.best(), 8, 9, 10}


@pytest.mark.parametrize("change", ["train.epochs=3", "train.objective=sft", "trainer.precision=bfloat16"])
def test_a_fork_from_an_unsaved_round_equals_one_from_a_saved_round(tmp_path, change):
    forks = []
    for name, saves in (("rare", []), ("saving", EVERY_SAVE)):
        parent = advance(tmp_path / name, config_of("in turn", *saves))
        assert parent.has_weights(4) == bool(saves)
        forks.append(advance(tmp_path / f"{name}-fork", config_of("in turn", *saves, change), parent=parent, number=5))
    assert findings(forks[0]) == findings(forks[1])
    assert [weights(forks[0], number) for number in (2, 4, 5, 7)] == [weights(forks[1], n) for n in (2, 4, 5, 7)]
    assert weights(forks[0], 4) == weights(parent, 4) and weights(forks[0], 5) != weights(parent, 5)


def test_a_damaged_save_is_made_again_and_costs_no_round(tmp_path, cli):
    record = advance(tmp_path / "run", config_of("in turn"))
    before, whole = results(record), weights(record, 7)
    (record.model(7) / MODEL_FILE).write_text("damaged")
    cli("redo", record.address, "--yes")
    assert RunRecord(record.address).rounds == record.rounds
    mended = advance(record.address, config_of("in turn"))
    assert results(mended) == before and weights(mended, 7) == whole


def test_a_users_loss_makes_a_round_again_only_if_it_is_trusted_and_unchanged(tmp_path):
    (loss := tmp_path / "loss.py").write_text("from mcts_core.learning.objectives.tree import tree as mine\n")
    record = advance(tmp_path / "run", config_of("in turn", f"train.objective={loss}:mine"))
    with pytest.raises(UserError, match="--trust"):
        model_of(record, 1)
    assert model_of(record, 1, trust=True).is_dir()
    loss.write_text(loss.read_text() + "# edited\n")
    with pytest.raises(UserError, match="has changed"):
        model_of(record, 2, trust=True)


def test_an_overlapped_run_with_a_slow_trainer_ends_and_resumes_between_two_evaluations(tmp_path, monkeypatch):
    config, upload = config_of("overlapped", "eval.every=5", "rounds=4", "flow.save_minutes=0"), FolderStore.upload
    monkeypatch.setattr(ScriptedLearner, "seconds", 0.3)

    def die_in_a_save(store, key, file):
        if "0002/save" in key:
            raise Killed
        upload(store, key, file)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(FolderStore, "upload", die_in_a_save)
        advance(tmp_path / "killed", config)
    assert weights(advance(tmp_path / "killed", config), 4) == weights(advance(tmp_path / "calm", config), 4)


def test_the_champion_that_mlflow_serves_is_kept_until_it_has_another(tmp_path):
    record = advance(tmp_path / "run", config_of("in turn", "eval.every=1", "rounds=2"))
    number = 1 if record.best() != 1 else 2
    record.store.write(PUBLISHED, json.dumps({"round": number}).encode())
    assert advance(record.address, config_of("in turn", "eval.every=1", "flow.keep_models=1")).has_weights(number)
