"""Sources with a grader and a prompt of their own, and a guard set."""

import json

import pytest

from flows.recipes.configuring import load_config
from infra.runs.manifest import EXAMPLES
from infra.runs.record import RunRecord
from mcts_core import UserError
from mcts_core.config import Source
from mcts_core.engine import Sample
from mcts_core.evaluation.promotion import MIN_GUARD_PROBLEMS
from mcts_core.learning.examples import ExampleGroup
from tests.support.needs import ROOT
from tests.support.stand_ins import BASE, METHODS, ScriptedModel, advance

pytestmark = pytest.mark.usefixtures("stand_ins")
REWARD = "def size(response, problem, factor=1, offset=0):\n    return factor * (int(response[-1]) % 5) + offset\n"


def write(file, numbers):
    rows = ({"question": f"{n}+{3 * n}+{7 * n}", "answer": str(11 * n)} for n in numbers)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.fixture
def mixed(tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    plain, own = write(tmp_path / "plain.jsonl", range(100, 140)), write(tmp_path / "own.jsonl", range(200, 240))

    def config(*more, **options):
        grading = {"function": f"{tmp_path}/reward.py:size", "options": options}
        sources = [str(plain), {"source": str(own), "grading": grading, "prompt": {"template": "Own {question}\n"}}]
        sizes = ["data.validation_size=12", "data.test_size=0", "warm_start.problems=0", "search.problems=12"]
        return load_config("smoke", [*BASE, *METHODS["sample"], *sizes, f"data.train={json.dumps(sources)}", *more])

    return config


def test_each_source_is_asked_and_graded_its_own_way_and_has_its_own_figures(tmp_path, mixed, cli):
    record = advance(tmp_path / "run", mixed("train.objective=grpo"))
    decode = record.prompter().decode
    for tree in record.trees(1):
        is_own = tree.question.startswith("2")
        assert ("Own " in decode(tree.prompt), tree.origin) == (is_own, "own" if is_own else "plain")
        assert all((leaf.reward is not None) == is_own for leaf in tree.leaves())
    for summary in (record.summary(1, "search"), record.summary(1, "eval-validation-greedy")):
        assert "reward" not in summary and "accuracy" not in summary
        assert ["reward" in summary["by_source"][name] for name in ("own", "plain")] == [True, False]
    assert "validation/own" in cli("status", record.address).out
    assert "% of the range" in cli("compare", f"{record.address}@0", f"{record.address}@1").out

    assert "--trust" in cli("eval", record.address, code=2).err
    other = {"source": str(write(tmp_path / "other.jsonl", range(300, 306)))}
    other["grading"] = {"function": f"{tmp_path}/reward.py:size", "options": {"offset": 50}}
    found = json.loads(cli("eval", record.address, "--trust", "--set", json.dumps(other), "--json").out)
    assert 50 <= found["other/greedy"]["reward"] < 55


@pytest.mark.parametrize("method", ["train.objective=rwr", "train.objective=ppo", "train.group.deviation=batch"])
def test_the_scale_of_one_tasks_reward_changes_nothing(tmp_path, mixed, method):
    small, large = (
        advance(tmp_path / name, mixed(method, "rounds=2", **options))
        for name, options in (("small", {}), ("large", {"factor": 1024, "offset": -512}))
    )
    examples = [list(each.read(ExampleGroup, each.require(2, "pairs"), EXAMPLES)) for each in (small, large)]
    assert examples[0] == examples[1] and len({len(group.prompt) for group in examples[0]}) > 1
    assert small.validation_scores() == pytest.approx(large.validation_scores())


def test_a_source_keeps_its_settings_and_one_name_cannot_stand_for_two(tmp_path, mixed):
    record = advance(tmp_path / "run", mixed())
    with pytest.raises(UserError, match="both called own"):
        advance(record.address, mixed("rounds=2", factor=2))
    with pytest.raises(UserError, match=r"functon.*function"):
        load_config("smoke", ["data.train={source: a.jsonl, grading: {functon: x.py:y}}"])
    (tmp_path / "reward.py").write_text(REWARD + "# edited\n")
    config = mixed("rounds=2")
    more = config.data.model_copy(update={"train": [*config.data.train, Source(source="small-sums")]})
    for each in (config, config.model_copy(update={"data": more})):
        with pytest.raises(UserError, match="has changed"):
            advance(record.address, each)
    with pytest.raises(UserError, match=r"has changed.*from @0"):
        advance(tmp_path / "fork", config, parent=record, number=1)


def test_a_round_that_forgets_the_guard_set_is_not_the_best_and_a_champion_can_be_pinned(tmp_path, monkeypatch, cli):
    sample, seen = ScriptedModel.sample, []

    async def learning_and_forgetting(engine, prefix, draws, *, affinity=""):
        """Each round solves more of the other problems. From round 2 on, it solves none of the guard set."""
        seen.extend({engine.weights} - set(seen))
        number, age = (
            int(engine.tokenizer.decode(prefix).removeprefix("<s>").partition("+")[0]),
            seen.index(engine.weights),
        )
        if draws[0].alternatives:
            return await sample(engine, prefix, draws)
        is_right = age < 2 if number >= 900 else number % 4 <= age
        tokens = [*engine._encode(f"####{11 * number if is_right else 0}"), 1]
        return [Sample(tokens, [-0.1] * len(tokens), "eos")]

    monkeypatch.setattr(ScriptedModel, "sample", learning_and_forgetting)
    train, guard = (
        write(tmp_path / "train.jsonl", [*range(100, 200), 900]),
        write(tmp_path / "guard.jsonl", range(900, 900 + MIN_GUARD_PROBLEMS)),
    )
    settings = [f"data.train={train}", f"data.guard={guard}", "data.validation_size=16", "warm_start.problems=0"]
    config = load_config("smoke", [*BASE, *METHODS["repair"], *settings, "rounds=3", "flow.keep_models=1"])
    record = advance(tmp_path / "run", config)
    scores = record.validation_scores()
    assert scores[0] < scores[1] < scores[2] < scores[3] and record.best() == 1
    assert record.summary(2, "eval-guard-greedy")["worse_than"] == 1
    assert not any(problem.question.startswith("900") for problem in record.problems("train"))
    assert "cannot become the champion" in cli("status", record.address).err

    assert "round 0: pinned" in cli("champion", record.address, "--previous").out
    advance(record.address, config.model_copy(update={"rounds": 5}))
    assert not RunRecord(record.address).has_weights(2)
    cli("champion", f"{record.address}@2")
    record = advance(record.address, config.model_copy(update={"rounds": 6}))
    assert record.champion() == 2 and record.has_weights(2)
    assert "round 1: the best" in cli("champion", record.address, "--auto").out


@pytest.mark.parametrize("numbers", [[900], range(900, 905), [900, 901] * 6])
def test_a_guard_set_that_no_round_could_fail_is_refused(tmp_path, numbers):
    train, guard = write(tmp_path / "train.jsonl", range(100, 140)), write(tmp_path / "guard.jsonl", numbers)
    config = load_config("smoke", [*BASE, f"data.train={train}", f"data.guard={guard}", "warm_start.problems=0"])
    with pytest.raises(UserError, match=f"at least 6 problems .* has {len(set(numbers))} "):
        advance(tmp_path / "run", config)


def test_answers_are_found_by_round_source_verdict_reward_and_text(tmp_path, mixed, cli):
    record = advance(tmp_path / "run", mixed("rounds=2", "search.leaves=3"))

    def found(*flags):
        return [json.loads(line) for line in cli("answers", record.address, "--json", *flags).out.splitlines()]

    every = found()
    assert len(every) == sum(len(tree.leaves()) for number in (1, 2) for tree in record.trees(number))
    for flags, wanted in {
        "--round 2": lambda each: each["round"] == 2,
        "--source own --min-reward 2 --max-reward 3": lambda each: each["source"] == "own" and each["reward"] in (2, 3),
        "--verdict correct": lambda each: each["verdict"] == "correct",
        "--text X=1": lambda each: "x=1" in each["text"],
        "--trained": lambda each: each["trained"],
    }.items():
        assert [] != found(*flags.split()) == list(filter(wanted, every)) != every
    uses = {(each["verdict"], each["trained"]) for each in every if each["source"] == "plain" and each["trained"]}
    assert uses == {("correct", "reinforced"), ("wrong", "discouraged")}
    assert len(found("--set", "validation", "--round", "0")) == 12
    assert f"20 of {len(every)} matching" in cli("answers", record.address).out
    assert "own" in cli("answers", record.address, "--source", "owm", code=2).err


def test_the_figures_of_each_round_reach_tensorboard(tmp_path, mixed, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    record = advance(tmp_path / "run", mixed("rounds=2", f"tracking.on_round={ROOT}/examples/to_tensorboard.py:log"))
    events = EventAccumulator(str(tmp_path / "tensorboard/run")).Reload()
    sent = {event.step: event.value for event in events.Scalars("validation/by_source/own/reward")}
    stored = {number: each["by_source"]["own"]["reward"] for number, each in record.validation_summaries().items()}
    assert sent == pytest.approx(stored) and len(sent) == 3
