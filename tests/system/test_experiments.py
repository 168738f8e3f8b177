"""Forks, sweeps, and mending a run."""

import json
import shutil
import signal
import sys

import mlflow
import pytest

from flows.recipes.grid import variants
from infra.runs.record import PUBLISHED, RunRecord
from infra.runs.views.history import ENDING
from infra.tracking.client import local_uri
from tests.support.browser import browser_page
from tests.support.models import weight_gap
from tests.support.needs import ROOT
from tests.support.runs import LEAST, command, outcome

pytestmark = pytest.mark.slow
QUIET = "tracking.enabled=false"


def test_a_fork_with_another_loss_samples_nothing_and_equals_a_fresh_run(finished, tmp_path, flow):
    parent, settings = RunRecord(str(finished)), ["train.objective=ipo", "rounds=1"]
    fresh = shutil.copytree(finished, tmp_path / "fresh", ignore=shutil.ignore_patterns("0001", "0002"))
    flow("run", "smoke", "--out", fresh, *settings, QUIET)
    words = ["fork", f"{finished}@1", "--out", tmp_path / "fork", *settings]
    assert "searched" not in flow(*words).err
    fork = RunRecord(str(tmp_path / "fork"))
    assert fork.require(1, "search") == parent.require(1, "search")
    assert weight_gap(fork.model(1), RunRecord(str(fresh)).model(1)) == 0 < weight_gap(fork.model(1), parent.model(1))
    shutil.rmtree(finished)
    flow(*words, "rounds=2")
    assert "whole" in flow("verify", fork.address).out
    client = mlflow.MlflowClient(local_uri(), local_uri())
    [found] = client.search_runs(
        [client.get_experiment_by_name("mcts-dpo").experiment_id], f"tags.`mcts_dpo.key` = '{fork.header['id']}'"
    )
    assert (found.data.tags["forked_from"], found.data.params["train.objective"]) == (f"{finished}@1", "ipo")


def test_a_later_fork_keeps_earlier_rounds_as_they_were(smoke, tmp_path, flow):
    start = ["fork", f"{smoke.address}@2", "--out", tmp_path / "fork", QUIET]
    assert "earlier rounds depend on data.test_size" in flow(*start, "data.test_size=9", code=2).err
    assert not (tmp_path / "fork").exists()
    flow(*start, "train.objective=ppo", "search.problems=8")
    fork = RunRecord(str(tmp_path / "fork"))
    assert fork.require(1, "train") == smoke.require(1, "train") and fork.summary(2, "search")["trees"] == 8
    assert "mcts-dpo fork" in flow("run", "--out", fork.address, "search.problems=9", code=2).err
    assert "another run" in flow("fork", f"{smoke.address}@1", "--out", fork.address, code=2).err


def test_a_grid_splits_at_commas_outside_brackets_and_quotes():
    grid = variants("out", ["data.train=[a, b],c", "prompt.system='x, y'", "seed=0,1"])
    assert [variant.overrides[:2] for variant in grid[1:3]] == [
        [f"data.train={data}", "prompt.system='x, y'"] for data in ("[a, b]", "c")
    ]
    assert len({variant.out for variant in grid}) == 4 and len({variant.label for variant in grid}) == 2


def test_a_sweep_that_is_killed_midway_gives_the_same_table(smoke, tmp_path, flow):
    grid = [f"model={smoke.address}@0", "warm_start.problems=0", "rounds=1", "search.problems=16", QUIET]
    grid += ["train.learning_rate=1e-4,2e-3", "seed=0,1"]
    whole = flow("sweep", "smoke", "--out", tmp_path / "whole", *grid)
    assert whole.err.count("searched 16 problems") == 2 and whole.err.count("Prepared") == 1
    words = ["sweep", "smoke", "--out", tmp_path / "killed", *grid]
    crash = [ROOT / "tests/support/crash.py", "swap:commits/0001/train:3"]
    command(*crash, *words, program=sys.executable, code=-signal.SIGKILL)
    assert flow(*words).out == whole.out.replace("whole", "killed")
    rows = json.loads((tmp_path / "whole/sweep.json").read_text())
    scores = [RunRecord(address).validation_scores()[1] for address in rows[1]["runs"]]
    assert rows[1]["curve"][1]["mean"] == sum(scores) / 2 != rows[0]["curve"][1]["mean"]
    with browser_page() as page:
        page.goto((tmp_path / "whole/sweep.html").as_uri())
        assert (page.locator("polyline").count(), page.locator("tr").count(), page.errors) == (2, 3, [])
        assert "95% interval" in page.locator(".verdict").inner_text()
        page.get_by_role("link", name="run 2").first.click()
        assert page.locator(".state").inner_text().startswith("Finished")


@pytest.mark.parametrize("harm", ["damaged", "removed"])
def test_verify_names_any_one_file(finished, cli, harm):
    files = [
        f
        for f in finished.rglob("*")
        if f.is_file() and f.parent.name != "leases" and f.name not in (".lock", ENDING, PUBLISHED)
    ]
    assert len(files) > 40 and "whole" in cli("verify", finished).out
    for file in files:
        content = file.read_bytes()
        file.unlink()
        if harm == "damaged":
            file.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:] if content else b"?")
        assert cli("verify", finished, code=1).out.startswith(f"{file.relative_to(finished)} ")
        file.write_bytes(content)


@pytest.mark.parametrize("pattern", ["run.json", "commits/0002/search.json", "rounds/0002/save/*/model/*.safetensors"])
def test_redo_and_a_rerun_bring_it_back(finished, smoke, flow, pattern):
    next(finished.glob(pattern)).unlink()
    if pattern == "run.json":
        assert "mcts-dpo redo" in flow("status", finished, code=1).err
    else:
        assert "rounds/0002/" in flow("redo", finished, code=2).out and (finished / "commits/0002/train.json").exists()
    flow("redo", finished, "--yes")
    flow("run", "smoke", "--out", finished, QUIET)
    assert "whole" in flow("verify", finished).out and outcome(RunRecord(str(finished))) == outcome(smoke)


def test_stray_files_are_ignored_and_clean_frees_only_what_is_ours(finished, smoke, cli):
    shutil.copytree(finished / "commits/0002", finished / "commits/0003.bak")
    shutil.copytree(finished / "commits/0002", finished / "commits/0004")
    strays = ["commits/Thumbs.db", "commits/0001/train.json~", "commits/0001/notes.json", "rounds/0001/train/mine/a"]
    unneeded = ["rounds/0001/train/0123abcd/model/a", "partial/0001/search/x/trees/1.json", "scratch/0002-train/a"]
    for name in (*strays, *unneeded, unfinished := "partial/0003/search/x/trees/1.json"):
        (finished / name).parent.mkdir(parents=True, exist_ok=True)
        (finished / name).write_text("x")
    assert RunRecord(str(finished)).manifests == smoke.manifests
    assert cli("clean", finished, code=2).out.count("1 files") == 3 and (finished / unneeded[0]).exists()
    cli("clean", finished, "--yes")
    assert [name for name in (*strays, *unneeded, unfinished) if (finished / name).exists()] == [*strays, unfinished]
    assert "whole" in cli("verify", finished).out


def test_a_fork_with_another_grader_grades_the_earlier_answers_again(smoke, tmp_path, flow):
    (tmp_path / "odd.py").write_text("def grade(response, problem): return response[-1:] in tuple('13579')")
    flow("fork", f"{smoke.address}@2", "--out", tmp_path / "fork", f"grading.function={tmp_path}/odd.py:grade", QUIET)
    fork = RunRecord(str(tmp_path / "fork"))
    for number in (0, 1):
        answers = [p.response for p in smoke.predictions(number, "eval-validation-greedy")]
        odd = sum(a.text[-1:] in tuple("13579") and not a.cut_off for a in answers) / len(answers)
        assert fork.validation_scores()[number] == odd != smoke.validation_scores()[number]


def test_a_member_of_a_sweep_stops_where_it_would_alone(tmp_path, flow):
    flow("sweep", "smoke", "--out", tmp_path, *LEAST, "rounds=2", "flow.patience=5,1")
    assert [RunRecord(str(tmp_path / f"flow.patience-{n}")).rounds for n in (5, 1)] == [[0, 1, 2], [0, 1]]


def test_runs_that_differ_only_in_their_seeds_are_averaged():
    assert {variant.label for variant in variants("out", ["data.seed=0,1", "seed=0,1"])} == {"all"}


@pytest.mark.parametrize("change", ["search.problems=6", "search.tokens=1000", "search.revisit_share=0.3"])
def test_a_fork_with_rounds_of_another_size_goes_on_with_the_next_unseen_problems(smoke, tmp_path, flow, change):
    flow("fork", f"{smoke.address}@2", "--out", tmp_path / "fork", "search.problems=8", change, QUIET)
    taken, next_up = ([tree.problem for tree in run.trees(2)] for run in (RunRecord(str(tmp_path / "fork")), smoke))
    assert taken == next_up[: len(taken)] and taken


def test_a_fork_from_the_start_reads_an_edited_file_anew(tmp_path, flow):
    (file := tmp_path / "mine.csv").write_text("question,answer\n" + "".join(f"{n}+1,{n + 1}\n" for n in range(20)))
    words = ["run", "smoke", "--out", tmp_path / "run", *LEAST, f"data.train={file}", "rounds=0"]
    flow(*words)
    file.write_text(file.read_text() + "99+1,100\n")
    flow("fork", f"{tmp_path}/run@0", "--out", tmp_path / "fork")
    assert sum(RunRecord(str(tmp_path / "fork")).sets.values()) == 21


def test_eval_in_another_precision_is_done_anew_and_leaves_the_runs_own_figure(finished, cli):
    before = RunRecord(str(finished))
    for _ in range(2):
        cli("eval", f"{finished}@0", "engine.precision=bfloat16")
    after = RunRecord(str(finished))
    assert len(after.manifests) == len(before.manifests) + 1
    assert after.evaluations(0)["test"] == before.evaluations(0)["test"]


def test_settings_that_nothing_reads_are_named_and_do_not_stop_a_run_from_going_on(finished, flow):
    idle = ["search.leaves=16", "train.ppo.gamma=0.5", "grading.options.strict=true", "train.ptx_weight=3"]
    said = flow("run", "smoke", "--out", finished, *idle, QUIET).err
    assert (
        said.count("changes nothing here") == 4 and "search.leaves changes nothing here: it is read only under" in said
    )


def test_a_warm_start_finds_the_problems_that_have_solutions_and_the_rounds_take_the_others(tmp_path, flow):
    rows = [f"{n}+1,{n + 1},{f'{n}+1={n + 1}' if n % 4 == 0 else ''}\n" for n in range(40)]
    (file := tmp_path / "mine.csv").write_text("question,answer,solution\n" + "".join(rows))
    given = [
        f"data.train={file}",
        "warm_start={problems: 6, batch_size: 1, epochs: 1}",
        "search.problems=30",
        "search.iterations=1",
    ]
    flow("search", "smoke", "--out", tmp_path / "run", *LEAST, *given)
    run = RunRecord(str(tmp_path / "run"))
    warm = [problem.key for problem in run.problems("train") if problem.solution][:6]
    assert run.summary(0, "train")["updates"] == 6 and not {tree.problem for tree in run.trees(1)} & {*warm}


def test_a_model_that_mlflow_never_got_is_not_announced(finished, flow):
    said = flow("run", "smoke", "--out", finished, "tracking.uri=http://127.0.0.1:1")
    assert "MLflow is not up to date" in said.err and "In MLflow" not in said.out


STALLED_PREFECT = """
import logging, os, signal, psutil
from flows.scheduling.local import prefect_server
with prefect_server():
    from prefect import flow
    from prefect.events import emit_event
    from prefect.logging.handlers import APILogWorker
    flow(lambda: None)()
    for process in psutil.Process().children(recursive=True):
        if "server" in process.cmdline() or "uvicorn" in process.cmdline():
            process.kill()
    APILogWorker.instance().send({"message": "last words"})
    emit_event("last.words", {"prefect.resource.id": "test"})
print("done")
"""


def test_logs_and_events_that_prefect_cannot_take_neither_alarm_nor_hold_up_the_exit():
    done = command("-c", STALLED_PREFECT, program=sys.executable, timeout=100)
    assert (done.stdout, done.stderr) == ("done\n", "")


LOGGING_ON_A_THREAD = """
import logging, threading, psutil
from flows.scheduling.local import prefect_server
with prefect_server():
    from prefect import flow, get_client
    from prefect.logging.handlers import APILogHandler
    from flows.scheduling.logs import attach_logging

    @flow
    def speak():
        attach_logging()
        (thread := threading.Thread(target=logging.getLogger("mcts_dpo").info, args=["from afar"])).start()
        thread.join()

    speak()
    APILogHandler().flush()
    print(any(entry.message == "from afar" for entry in get_client(sync_client=True).read_logs()))
    print(any("--factory" in process.cmdline() for process in psutil.Process().children()))
"""


def test_a_line_that_another_thread_logs_reaches_the_runs_server_and_starts_no_other(tmp_path):
    done = command("-c", LOGGING_ON_A_THREAD, program=sys.executable, env={"MCTS_DPO_HOME": str(tmp_path)})
    assert done.stdout.split() == ["True", "False"]
