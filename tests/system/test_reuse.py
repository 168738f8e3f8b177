"""Work that is reused is the work that a fresh run would have done, whichever setting differs.

The engine and the trainer are scripted. What they give follows from all that they are asked, and from the weights.
"""

import random
from typing import Literal, get_args, get_origin

import pytest
from pydantic import ValidationError

from flows.recipes.configuring import load_config
from infra.runs.writing.fingerprints import work_of
from mcts_core import Config, UserError
from mcts_core.config import apply_overrides, built_in
from mcts_core.config.loading import as_overrides
from mcts_core.config.readers import CHOOSERS, all_settings, read_by, settings_of, unread, values_of
from mcts_core.config.section import Section
from mcts_core.learning.row_loss import RowLoss
from tests.support.acting import SHOP
from tests.support.stand_ins import BASE, METHODS, advance, results, what_training_does

pytestmark = pytest.mark.usefixtures("stand_ins")
# These name services and places, or put real trainers and engines in place of the scripted ones.
OUTSIDE = ("flow.pools", "flow.search_shards", "flow.scratch_dir", "tracking", "trainer.hostfile", "engine.urls")
TEXTS = {
    "model": "tiny",
    "tiny.head_width": 6,
    "data.train": [{"source": "small-sums", "count": 50}],
    "data.validation": [{"source": "small-sums", "count": 3}],
    "data.test": [{"source": "small-sums", "count": 3}],
    "data.guard": [{"source": "small-sums", "count": 12}],
    "data.frozen": None,
    "train.data": [],
    "train.ptx_data": [{"source": "small-sums", "count": 3}],
    "prompt.template": "Q {question}\n",
    "prompt.date": "2020-02-02",
    "prompt.examples": [{"question": "1+1", "solution": "####2"}],
    "prompt.stop": ["Q"],
    "grading.function": None,
    "grading.weights": [],
    "environment.tools": [f"{SHOP}:toss"],
    "environment.factory": f"{SHOP}:Unscored",
    "environment.agent": None,
    "environment.mcp": [],
    "environment.branching": "copy",
    "train.teacher": None,
    "pairs.rule": "ranked",
    "eval.modes": ["sample"],
    "eval.judge.kind": "graded",
    "search.judge.kind": "graded",
    "search.merge.threshold": None,
    "search.outcome.early_scale": [0.5],
    "warm_start.stop_accuracy": 0.5,
    "rounds": 2,
}


def another_value(key, value, rng):
    annotation = all_settings()[key].field.annotation
    if key in TEXTS:
        return TEXTS[key]
    if key in CHOOSERS:
        return rng.choice(sorted(CHOOSERS[key].keys() - {value}))
    if get_origin(annotation) is Literal:
        return rng.choice([choice for choice in get_args(annotation) if choice != value])
    if isinstance(value, bool):
        return not value
    if isinstance(value, dict):
        return value  # our own methods take no options
    if isinstance(value, list):
        return [item / 2 for item in value] if value and not isinstance(value[0], str) else ["other"]
    if isinstance(value, str) or "str" in str(annotation):
        return "other"
    if "int" in str(annotation).lower():
        return 2 if value is None else value + 1
    return value * 0.9 if value else 0.25


def changed(config, keys, rng):
    """With another value for each of these settings that can have one."""
    before = values_of(config)
    for key in keys:
        value = another_value(key, before[key], rng)
        try:
            config = Config.model_validate(apply_overrides(config.model_dump(mode="json"), as_overrides({key: value})))
        except ValidationError:
            continue  # it does not go with the others
    return config


def assert_as_if_fresh(folder, first, config):
    fresh = advance(folder / "fresh", config)
    member = advance(folder / "member", config, siblings=[first])
    assert results(member) == results(fresh)
    # A fork of round 1 keeps round 0 as it was, so it equals a fresh run only where that round would be the same.
    alike = all(results(first).get(name) == files for name, files in results(fresh).items() if name < "0001")
    for number in (0, 1) if alike else (0,):
        try:
            forked = advance(folder / f"fork-{number}", config, parent=first, number=number)
        except UserError as refusal:
            assert number and "earlier rounds depend on" in str(refusal)
            continue
        later = [name for name in results(fresh) if name >= f"{number:04}"]
        assert {name: results(forked).get(name) for name in later} == {name: results(fresh)[name] for name in later}


KEYS = [key for key in all_settings() if not key.startswith(OUTSIDE)]


@pytest.mark.parametrize("method", METHODS)
def test_a_stage_is_the_same_whatever_the_settings_that_are_said_not_to_change_it(tmp_path, method):
    config = load_config("smoke", [*BASE, *METHODS[method]])
    first, read = advance(tmp_path / "first", config), set()
    for number, stage in ((0, "prepare"), (0, "train"), (1, "search"), (1, "pairs"), (1, "train")):
        if not first.get(number, stage):
            continue
        read |= {key for how in ("result", "rounding", "speed") for key in read_by(config, work_of(number, stage), how)}
        others = [
            key
            for key in KEYS
            if key not in read and key not in CHOOSERS and key not in ("train.sft_source", "eval.every")
        ]
        other = changed(config, others, random.Random(stage))
        before, after = values_of(config), values_of(other)
        assert sum(before[key] != after[key] for key in others) > 0.8 * len(others)
        fresh = advance(tmp_path / f"{number}-{stage}", other.model_copy(update={"rounds": number}))
        assert fresh.require(number, stage).fingerprint == first.require(number, stage).fingerprint


@pytest.mark.parametrize("seed", range(12))
def test_forks_and_members_of_a_sweep_equal_fresh_runs(tmp_path, seed):
    """Between them, the seeds change every setting. Those of round 0 go together, as they leave nothing to reuse."""
    rng, config = (
        random.Random(seed),
        load_config("smoke", [*BASE, *list(METHODS.values())[seed % len(METHODS)], "rounds=2"]),
    )
    early = [key for key in KEYS if any({"prepare", "warm_start"} & {*mark.work} for mark in all_settings()[key].marks)]
    keys = early[seed - 10 :: 2] if seed >= 10 else [key for key in KEYS if key not in early][seed::10]
    assert_as_if_fresh(tmp_path, advance(tmp_path / "first", config), changed(config, keys, rng))


@pytest.mark.parametrize("setting", ["train.promotion_alpha=0.9", "grading.sandbox.processes=3"])
def test_a_search_depends_on(tmp_path, setting):
    given = [*BASE, *METHODS["sample"]]
    first = advance(tmp_path / "first", load_config("smoke", given))
    with pytest.raises(UserError, match=setting.partition("=")[0]):
        advance(first.address, load_config("smoke", [*given, setting]))
    forked = advance(tmp_path / "fork", load_config("smoke", [*given, setting]), parent=first, number=1)
    assert forked.require(1, "search") != first.require(1, "search")


def test_every_setting_says_what_it_changes():
    class Careless(Section):
        forgotten: int = 0

    assert [key for key, setting in all_settings().items() if not setting.marks] == []
    assert [setting.key for setting in settings_of(Careless) if not setting.marks] == ["forgotten"]


@pytest.mark.parametrize("objective", built_in.OBJECTIVES)
def test_no_loss_reads_a_setting_that_it_does_not_declare(objective):
    config = load_config("smoke", [f"train.objective={objective}", "train.teacher=larger"])
    idle = [key for key in unread(config) if key.startswith("train.")]
    other = changed(config, idle, random.Random(0))
    assert other != config and what_training_does(other.train) == what_training_does(config.train)


@pytest.mark.parametrize("objective", built_in.OBJECTIVES)
def test_a_loss_is_handed_its_own_class_of_settings(objective):
    train = load_config("smoke", [f"train.objective={objective}", "train.teacher=larger", "train.beta=0.7"]).train
    handed = RowLoss(train).config
    assert type(handed) is train.definition.settings
    assert getattr(handed, "beta", None) == (0.7 if objective in ("tree", "dpo", "cdpo", "ipo") else None)
