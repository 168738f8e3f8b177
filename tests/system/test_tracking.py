"""MLflow as a place to watch, compare and load runs, on a real server."""

import json
import os
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import mlflow
import pytest
from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository

from flows.publishing.mirror import mirror
from flows.publishing.registry import model_name
from infra.runs.views.status import live_figures
from infra.tracking.client import Tracker
from mcts_core.config import TrackingConfig
from tasks.save import remove_old_saves
from tests.support.browser import browser_page
from tests.support.runs import command, do, opened
from tests.support.services import wait_for

pytestmark = pytest.mark.slow
LOAD = """
import json, sys
sys.modules.update(dict.fromkeys(["mcts_core", "infra"]))
import mlflow
print(json.dumps(mlflow.pyfunc.load_model(sys.argv[1]).predict(sys.argv[2:])))
"""


@pytest.fixture
def tracked(mlflow_server, request):
    return [f"tracking.uri={mlflow_server.url}", f"tracking.experiment={request.node.name}"]


def test_training_figures_are_there_before_the_stage_has_ended(warmed, tracked, cli, monkeypatch):
    from infra.trainer.learner import Learner

    seen, learn = {}, Learner.learn

    def watched(learner, job, on_event, **rest):
        def follow(event):
            on_event(event)
            if not seen:  # the stage cannot end while this waits
                found = wait_for(
                    lambda: tracker.parent_of(run.record.header, run.record.address).data.metrics.get(
                        "live/train/loss"
                    ),
                    60,
                )
                seen.update(
                    tracker.parent_of(run.record.header, run.record.address).data.metrics,
                    sent=event["loss"],
                    loss=found,
                )
                seen["stored"] = wait_for(lambda: live_figures(run.record))

        return learn(learner, job, follow, **rest)

    monkeypatch.setattr(Learner, "learn", watched)
    with ThreadPoolExecutor(1) as thread:
        with opened(warmed, *tracked) as run:
            tracker = Tracker(run.config.tracking)
            mirror(run.record)
            following = thread.submit(command, "status", warmed, "--follow")
            do(run, 1, "search", "pairs", "train")
        assert "Best model" in following.result().stdout
    assert seen["loss"] == seen["sent"] == seen["stored"][0]["figures"]["loss"]
    assert all(seen[f"live/train/{name}"] > 0 for name in ("gradient_norm", "learning_rate", "tokens_per_second"))
    assert live_figures(run.record) == []


def test_the_champion_answers_in_a_fresh_process_after_the_run_is_gone(finished, tracked, mlflow_server, tmp_path):
    with opened(finished, *tracked, "flow.keep_models=1") as run:
        remove_old_saves(run, run.record.rounds[-1])
        mirror(run.record, "FINISHED")
        expected = run.record.predictions(run.record.best(), "eval-validation-greedy")[:5]
    shutil.rmtree(finished)
    words = [
        "-c",
        LOAD,
        f"models:/{model_name(run.record, run.record.header['id'])}@champion",
        *(prediction.question for prediction in expected),
    ]
    done = command(*words, program=sys.executable, env={"MLFLOW_TRACKING_URI": mlflow_server.url}, cwd=tmp_path)
    assert json.loads(done.stdout) == [prediction.response.text for prediction in expected]


def test_the_link_shows_the_runs_and_they_can_be_ranked(finished, tracked, cli):
    with opened(finished, *tracked) as run:
        mirror(run.record, "FINISHED")
    cli("redo", f"{finished}@1", "--yes")
    with opened(finished, *tracked) as run:
        mirror(run.record, "FINISHED")
    tracker = Tracker(run.config.tracking)
    assert (
        len(tracker.runs(run.record.header["id"])) == 2
        and tracker.parent_of(run.record.header, run.record.address).data.metrics["best/round"] == 0
    )
    with browser_page(1600) as page:
        page.goto(tracker.link())
        page.get_by_role("link", name="run", exact=True).wait_for(timeout=120_000)
        page.get_by_test_id("sort-select-dropdown").click()
        page.get_by_placeholder("Search", exact=True).fill("best/validation/accuracy")
        page.get_by_role("menuitemcheckbox", name="best/validation/accuracy").click()
        page.get_by_text(f"{run.record.validation_scores()[0]:.3f}"[:4]).first.wait_for()


def test_an_experiment_made_through_the_server_takes_a_plain_run_with_any_subject(finished, tracked, caplog):
    Tracker(TrackingConfig(uri=tracked[0].partition("=")[2], experiment="through the server"))
    subjects = ["Misc.", ".NET", "..", "a/b", "代数", "几何", "गणित"]
    with opened(finished, "tracking.experiment=through the server") as run:
        run.record.summary(1, "eval-validation-greedy")["by_subject"] = {name: {"accuracy": 0.5} for name in subjects}
        mirror(run.record, "FINISHED")
    parent = Tracker(run.config.tracking).parent_of(run.record.header, run.record.address)
    names = [name for name in parent.data.metrics if "by_subject" in name]
    assert (
        len(names) == len(subjects) and "validation/by_subject/代数/accuracy" in names and "MLflow" not in caplog.text
    )
    served = mlflow.MlflowClient(tracked[0].partition("=")[2])
    assert "report.html" in {item.path for item in served.list_artifacts(parent.info.run_id)}


def test_a_refusal_is_shown_with_its_cause_and_not_tried_each_round(finished, cli):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(401, "Who are you")

        def log_message(self, *_):
            pass

    asked, said = [], []
    with HTTPServer(("127.0.0.1", 0), Refusing) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        patch.setattr("flows.publishing.mirror.log.warning", lambda text, *values: said.append(text % values))
        with opened(finished, f"tracking.uri=http://127.0.0.1:{server.server_port}") as run:
            mirror(run.record)
            before = len(asked)
            mirror(run.record)
        server.shutdown()
    assert len(asked) == before > 0 and len(said) == 1 and "refused" in said[0] and "401" in said[0]


def test_an_upload_gets_time_for_its_size(mlflow_server, tmp_path, monkeypatch):
    class Slow(BaseHTTPRequestHandler):
        def do_PUT(self):
            received.append(len(self.rfile.read(int(self.headers["Content-Length"]))))
            time.sleep(2)  # as a server does while it passes the file on to S3
            self.send_response(200)
            self.end_headers()

    received, tracker = [], Tracker(TrackingConfig(uri=mlflow_server.url))
    (tmp_path / "weights").write_bytes(bytes(30 << 20))
    with HTTPServer(("127.0.0.1", 0), Slow) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        files = HttpArtifactRepository(f"http://127.0.0.1:{server.server_port}/api/2.0/mlflow-artifacts/artifacts")
        monkeypatch.setattr(tracker.client, "log_artifacts", lambda _, folder, name: files.log_artifacts(folder, name))
        run = tracker.client.create_run("0")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        tracker.log_folder(run, tmp_path)
        server.shutdown()
    assert received == [30 << 20] and os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] == "1"
