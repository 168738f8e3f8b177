"""Users' own code in a run, and the Python interface."""

import asyncio
import re
import shutil
import sys

import pytest

import flows
import infra
from flows.publishing.summary import sweep_table
from flows.scheduling.stages import as_task
from infra.runs.record import RunRecord
from infra.runs.views.compare import over_seeds
from mcts_core import Problem, UserError, pairs_of
from mcts_core.config import FlowConfig
from mcts_core.errors import EngineError
from tasks.report.content import overview
from tests.support.learning import assert_learned, examples
from tests.support.needs import ROOT
from tests.support.runs import command, do, one_round, opened


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    return tmp_path


def test_importing_the_packages_and_reading_a_config_imports_nothing_heavy():
    code = "import sys, flows, infra; flows.load_config('smoke').train.needs_reference; print(*sys.modules)"
    assert not {"torch", "prefect", "mlflow"} & {*command("-c", code, program=sys.executable).stdout.split()}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("search.strategy=repiar", "should be one of repair, sample, puct"),
        ("search.strategy=none.py:f", "there is no file"),
        ("search.strategy=tasks:search", "there is no file"),
        ("search.strategy=examples/strategy.py:other", "has no attribute 'other'"),
        ("search.strategy=examples/grader.py:closeness", "must be an `async def`"),
        ("search.strategy=examples/strategy.py:retry_from_lines search.options.trys=1", "mean search.options.tries?"),
        ("search.options.tries=1", "unknown setting search.options.tries"),
        ("train.objective=examples/simpo.py:simpo train.options.gamma=big", "train.options.gamma: should be a valid"),
        ("pairs.rule=examples/source.py:sums", "must be callable as sums(tree, config, rng)"),
        ("grading.function=examples/grader.py:closeness grading.options.per_unt=1", "mean grading.options.per_unit?"),
        ("eval.judge.kind=broken.py:Judge", 'broken.py", line 1'),
        ("data.train=failing.py:rows", "ModuleNotFoundError: No module named 'absent'"),
    ],
)
def test_a_mistake_in_a_plug_in_is_found_before_anything_starts(folder, cli, settings, message):
    (folder / "broken.py").write_text("def (")
    (folder / "failing.py").write_text("import absent")
    assert message in cli("run", "smoke", "--out", "new", *settings.split(), code=2).err
    assert not (folder / "new").exists()


@pytest.mark.slow
def test_a_run_with_every_example_goes_on_elsewhere_and_names_an_edit(folder, smoke, flow, monkeypatch):
    words = ["run", "examples/everything.yaml", "--out", folder / "mine", f"model={smoke.address}@0"]
    flow(*words, "tracking.enabled=false")
    assert_learned(record := RunRecord("mine"))
    assert any(0 < (node.reward or 0) < 1 for tree in record.trees(1) for node in tree.nodes)
    assert record.evaluations(1)["validation"].summary.keys() & {"reward", "accuracy"} == {"reward"}
    named = {"strategy": "search.strategy", "judge": "search.judge.kind", "pair_rule": "pairs.rule"}
    for name, key in (
        named | {"simpo": "train.objective", "grader": "grading.function", "source": "data.train"}
    ).items():
        source = (file := folder / f"examples/{name}.py").read_text()
        file.write_text(f"{source}# edited\n")
        error = flow(*words, "rounds=2", code=2).err
        assert f"{key} (the file of examples/{name}.py:" in error and error.count("has changed") == 1
        file.write_text(source)
    shutil.rmtree("examples")
    monkeypatch.chdir(folder.parent)
    flow("run", "--out", record.address, "rounds=2")
    assert_learned(RunRecord(record.address), 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "source"),
    [
        ("search.strategy", "async def mine(tree, expander):\n    return {}['slip']"),
        ("train.objective", "def mine(batch, config):\n    return {}['slip']"),
    ],
    ids=["here", "in a rank"],
)
def test_its_error_shows_its_traceback_and_it_can_be_mended(folder, warmed, flow, key, source):
    (folder / "mine.py").write_text(source)
    words = ["run", "smoke", "--out", warmed, f"{key}=mine.py:mine", "rounds=1", "tracking.enabled=false"]
    error = flow(*words, code=2).err
    assert 'mine.py", line 2, in mine' in error and "KeyError: 'slip'" in error and "tried again" not in error
    mended = "await expander.finish(tree, tree.root)" if "async" in source else "batch.chosen.nll"
    (folder / "mine.py").write_text(source.replace("{}['slip']", mended))
    flow(*words)


@pytest.mark.slow
@pytest.mark.parametrize(("error", "attempts"), [(KeyError, 1), (RuntimeError, 1), (OSError, 3), (EngineError, 3)])
def test_only_what_may_pass_is_retried(flow, error, attempts):
    tried = []

    def work():
        tried.append(1)
        raise error("injected")

    with pytest.raises(error):
        as_task(work, "work", "work", FlowConfig(retries=2, retry_seconds=0))
    assert len(tried) == attempts


@pytest.mark.slow
def test_rewards_rank_answers_that_are_all_wrong(folder, warmed):
    (folder / "near.py").write_text("def grade(response, problem): return sum(map(ord, response)) % 97 / 100")
    for name in ("eval-validation-greedy", "eval-test-greedy"):
        (warmed / f"commits/0000/{name}.json").unlink()
    given = ["search.strategy=sample", "search.judge={kind: outcome}", "grading.function=near:grade"]
    record = one_round(warmed, *given, "train.objective=grpo", stages=("search", "pairs"))
    found = [(tree, pair) for tree in record.trees(1) for pair in pairs_of(tree)]
    assert len(found) > 10 and not any(tree.solved for tree, _ in found) and record.summary(1, "pairs")["traces"] > 20
    assert all(pair.chosen.node.reward > (pair.rejected.node.reward or 0) for _, pair in found)


@pytest.mark.slow
def test_a_user_of_tasks_py_on_the_path_gets_their_own_file(folder):
    (folder / "tasks.py").write_text("def grade(response, problem): return response == 'mine'")
    (folder / "rows.csv").write_text("response\nmine\n")
    for function in ("tasks:grade", "tasks.py:grade"):
        assert (
            '"correct": true'
            in command("grade", "rows.csv", f"grading.function={function}", env={"PYTHONPATH": "."}).stdout
        )
    assert "there is no run" in command("status", "none", code=2, env={"PYTHONPATH": "."}).stderr


@pytest.mark.slow
def test_the_interface_works_inside_a_running_event_loop(smoke, warmed, flow):
    async def notebook():
        with infra.open_searcher(f"{smoke.address}@0", strategy="repair", judge={"kind": "outcome"}) as searcher:
            trees = searcher.search(
                [Problem(question="41+2-1", answer=42), *infra.read_problems("small-sums", count=30)]
            )
            with pytest.raises(UserError, match="has no answer"):
                searcher.search([Problem(question="1+1")])
            rows = searcher.pairs(trees)
        config = flows.load_config("smoke", ["tracking.enabled=false"])
        return trees, rows, flows.run(config, out=warmed, rounds=1, train={"beta": 1e-06})

    trees, rows, run = asyncio.run(notebook())
    assert (
        trees[0].answer == "42" and len(rows) == sum(len(pairs_of(t, forks="all", filter="outcome")) for t in trees) > 0
    )
    assert [entry.number for entry in run.rounds] == [0, 1] and run.config.train.beta == 1e-6
    assert len(run.rounds[1].trees()) == 48 and run.rounds[1].pairs() and (run.best.model / "config.json").is_file()
    assert run.best.accuracy["validation"] == max(entry.accuracy["validation"] for entry in run.rounds)


@pytest.mark.slow
def test_the_example_hands_pairs_to_trl(folder, smoke):
    assert "train_loss" in command("examples/with_trl.py", smoke.address, program=sys.executable).stdout


@pytest.mark.slow
def test_a_reward_that_never_reaches_the_threshold_is_learned_from_and_shown_by_its_name(folder, warmed, cli):
    (folder / "near.py").write_text(
        "def grade(response, problem): return 0.9 * response.endswith(problem.answer) - 0.1"
    )
    for name in ("eval-validation-greedy", "eval-test-greedy"):
        (warmed / f"commits/0000/{name}.json").unlink()
    given = ["search.strategy=repair", "search.judge={kind: outcome}", "train.objective=tree", "search.problems=24"]
    with opened(warmed, *given, "grading.function=near:grade") as run:
        do(run, 0, "evaluate")
        do(run, 1, "search", "pairs", "train", "evaluate")
    record = run.record
    trees = {tree.problem: tree for tree in record.trees(1)}
    assert "solved" not in record.summary(1, "search") and -0.1 < record.summary(1, "search")["reward"] < 0.8
    assert len(examples(record, 1)) > 5
    for bundle in examples(record, 1):
        for trace in bundle.traces:
            assert run.prompter.text(trace.prefix + trace.tokens).endswith(trees[bundle.problem].answer)
    assert_learned(record)
    before, after = (record.summary(number, "eval-validation-greedy")["reward"] for number in (0, 1))
    assert f"mean reward {after:.3f} (" in cli("status", warmed).out
    [shown] = re.findall(r"B - A: (\S+) in mean reward", cli("compare", f"{warmed}@0", f"{warmed}@1").out)
    assert float(shown) == pytest.approx(after - before, abs=1e-3)
    assert "mean reward" in sweep_table([{"settings": "all"} | over_seeds([record])])[1][-1]
    assert overview(record, "")["rounds"][1]["eval"]["validation"]["reward"] == after


def test_two_searches_draw_different_samples(tiny):
    settings = {"strategy": "sample", "leaves": 1, "prompt": {"response_tokens": 8}}
    with infra.open_searcher(tiny, **settings) as searcher:
        [first], [second] = (searcher.search([Problem(question="1+1", answer=2)]) for _ in range(2))
    assert first.final.tokens != second.final.tokens
