"""Real Prefect server and workers, MLflow server and S3."""

import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import mlflow
import psutil
import pytest
import urllib3

from flows.scheduling import pools
from infra import open_searcher
from infra.machine.home import home
from infra.processes import services
from infra.processes.children import answers, free_port
from infra.runs.record import RunRecord
from infra.store import open_store
from infra.store.sealed import seal
from mcts_core import records
from mcts_core.errors import StoreError
from tests.support.installs import installed
from tests.support.learning import assert_learned
from tests.support.models import weight_gap
from tests.support.needs import ROOT
from tests.support.runs import BIN, MARK, command, marked_processes, outcome
from tests.support.services import kill, wait_for

pytestmark = pytest.mark.slow
API_KEY = "planted-api-key-2342"
POOLS = ["flow.pools.search=sampling", "flow.pools.train=training"]


class Cluster:
    def __init__(self, api, tracking):
        self.api, self.tracking = api, tracking
        self.environment = {"PREFECT_API_URL": api, "MLFLOW_TRACKING_URI": tracking, "SGLANG_API_KEY": API_KEY}
        self.command("deploy", "smoke", "--pool", "parents", *POOLS)
        self.workers = {}
        for pool in ("parents", "sampling", "training"):
            self.start_worker(pool)

    def start_worker(self, pool):
        self.workers[pool] = services.start_worker(pool, self.api, self.environment | {MARK: pool})

    def command(self, *words, **options):
        return command(*words, env=self.environment, **options)

    def call(self, route, body=None):
        """Like Prefect's own client, it asks again while the server's database is busy."""
        retries = urllib3.Retry(8, allowed_methods=None, status_forcelist=[503], backoff_factor=0.2)
        reply = urllib3.request(
            "GET" if body is None else "POST", self.api + route, json=body, retries=retries, timeout=120
        )
        assert reply.status < 300, reply.data
        return json.loads(reply.data or "null")

    def start(self, out, overrides, deployment="run"):
        parameters = {"recipe": "smoke", "out": str(out), "overrides": overrides}
        identity = self.call(f"/deployments/name/mcts-dpo/{deployment}")["id"]
        return self.call(f"/deployments/{identity}/create_flow_run", {"parameters": parameters})["id"]

    def state(self, flow_run):
        return self.call(f"/flow_runs/{flow_run}")["state"]

    def ending(self, flow_run):
        final = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
        return wait_for(lambda: (state := self.state(flow_run))["type"] in final and state, 600, "the flow run to end")

    def runs(self, out, **parameters):
        found = self.call("/flow_runs/filter", {"sort": "EXPECTED_START_TIME_ASC"})
        return [run for run in found if (parameters | {"out": str(out)}).items() <= run["parameters"].items()]


@pytest.fixture(scope="module")
def cluster(prefect_url, mlflow_server, s3):
    cluster = Cluster(prefect_url, mlflow_server.url)
    yield cluster
    for worker in cluster.workers.values():
        worker.stop()


def copied_to_s3(folder, address):
    """With an identity of its own, so that MLflow does not take it for the run that it was copied from."""
    store, header = open_store(address), RunRecord(str(folder)).header | {"id": address.rpartition("/")[2]}
    for file in (file for file in folder.rglob("*") if file.is_file()):
        store.write(file.relative_to(folder).as_posix(), file.read_bytes())
    store.write("run.json", seal(json.dumps(header).encode()))
    return address


def assert_mirrored_once(cluster, record):
    client = mlflow.MlflowClient(cluster.tracking, cluster.tracking)
    experiment = client.get_experiment_by_name("mcts-dpo").experiment_id
    runs = client.search_runs([experiment], f"tags.`mcts_dpo.key` LIKE '{record.header['id']}%'")
    [parent] = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    assert len(runs) == len(record.rounds) + 1 and parent.info.status == "FINISHED"
    points = client.get_metric_history(parent.info.run_id, "validation/accuracy")
    assert sorted((point.step, point.value) for point in points) == sorted(record.validation_scores().items())
    name = f"{record.name}-{record.header['id'][:6]}"
    assert len(client.search_model_versions(f"name = '{name}'")) == len(record.rounds)
    assert client.get_model_version_by_alias(name, "champion").tags["address"] == record.model_address(record.best())
    return client, runs


def test_a_deployment_runs_two_rounds_over_two_pools_in_s3_and_its_schedule_then_pauses(cluster, smoke):
    out, overrides = "s3://runs/pooled", [*POOLS, "flow.search_shards=2"]
    parameters = [
        "-p",
        "recipe=smoke",
        "-p",
        f"out={out}",
        "-p",
        "rounds=2",
        "-p",
        f"overrides={json.dumps(overrides)}",
    ]
    watched = cluster.command(
        "deployment", "run", "mcts-dpo/run", *parameters, "--watch", "--watch-interval", "2", program="prefect"
    )
    record = RunRecord(out)
    assert outcome(record) == outcome(smoke)
    children = [run for run in cluster.runs(out) if "stage" in run["parameters"]]
    assert sorted(run["work_pool_name"] for run in children) == ["sampling"] * 4 + ["training"] * 3
    [summary] = cluster.call(
        "/artifacts/latest/filter", {"artifacts": {"key": {"any_": [f"rounds-{record.header['id']}"]}}}
    )
    assert "Round 2" in summary["data"] and f"]({cluster.tracking}/#/experiments/" in summary["data"]
    assert "every pool has a worker" in cluster.command("doctor", "--out", out).stdout

    schedule = ["deploy", "--pool", "parents", "--out", out, "--interval", "3600"]
    [name] = {re.search(r"\S+pooled\S+", cluster.command(*schedule).stdout)[0] for _ in range(2)}
    deployment = cluster.call(f"/deployments/name/{name}")
    assert len(deployment["schedules"]) == 1
    assert (
        cluster.ending(cluster.call(f"/deployments/{deployment['id']}/create_flow_run", {})["id"])["name"] == "Finished"
    )
    assert re.search(rf"{out} +every 1:00:00 +paused", cluster.command("schedules").stdout)
    assert cluster.call("/deployments/name/mcts-dpo/run")["parameters"] == {"recipe": "smoke", "overrides": POOLS}

    client, runs = assert_mirrored_once(cluster, record)
    places = [
        watched.stdout,
        watched.stderr,
        json.dumps(cluster.runs(out)),
        json.dumps(cluster.call("/logs/filter", {})),
    ]
    places += [str(run.to_dictionary()) for run in runs] + [record.store.read(key) for key in record.store.keys("")]
    places += [
        file.read_bytes()
        for file in home().rglob("*")
        if file.is_file() and file.parts[len(home().parts)] != "servers" and not file.name.endswith(("-wal", "-shm"))
    ]
    for secret in (API_KEY, "planted-s3-secret-4711"):
        assert not any((secret if isinstance(place, str) else secret.encode()) in place for place in places)
    assert client.list_artifacts(runs[0].info.run_id)


def test_the_example_of_a_run_that_goes_on_for_months(cluster, smoke, tmp_path):
    """The commands are the page's. Ticks come every minute for the first round, and are then set off by hand."""
    [script] = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/operations.md").read_text())
    deploy, append, change_rate, status, go_back, unpin = script.replace("\\\n", "").strip().split("\n")
    out, client = tmp_path / "runs/tickets", mlflow.MlflowClient(cluster.tracking, cluster.tracking)
    fresh, others = list(islice(smoke.problems("train"), 72)), list(islice(smoke.problems("train"), 72, 472))
    with open_searcher(f"{smoke.address}@0", strategy="sample", leaves=1, greedy_first=True) as greedy:
        basics = [problem for problem, tree in zip(others, greedy.search(others), strict=True) if tree.solved]
    for name, problems in (("tickets", fresh[:48]), ("today", fresh[48:72]), ("basics", basics)):
        records.write_lines(tmp_path / f"{name}.jsonl", problems)
    settings = {"base": "smoke", "model": str(smoke.model(0)), "warm_start": {"problems": 0}}
    settings |= {"data": {"validation_size": 9, "test_size": 0}, "search": {"problems": 24}, "train": {"epochs": 4}}
    (tmp_path / "my.yaml").write_text(json.dumps(settings))

    def shell(line):
        line = line.replace("mcts-dpo deploy", "mcts-dpo deploy --pool parents")
        environment = cluster.environment | {"PATH": f"{BIN}:{os.environ['PATH']}"}
        return command("-c", line, program="/bin/sh", env=environment, cwd=tmp_path)

    def tick():
        return cluster.ending(cluster.call(f"/deployments/{deployment['id']}/create_flow_run", {})["id"])["name"]

    def champion():
        version = client.get_model_version_by_alias("tickets", "champion")
        served = mlflow.artifacts.download_artifacts(version.source, tracking_uri=cluster.tracking) + "/data/weights"
        assert weight_gap(Path(served), RunRecord(str(out)).model(int(version.tags["round"]))) == 0
        return int(version.tags["round"])

    name = re.search(r"\S+next-round-tickets\S+", shell(deploy.replace("0 2 * * *", "* * * * *")).stdout)[0]
    deployment = cluster.call(f"/deployments/name/{name}")

    def ticks():
        return [run for run in cluster.runs(out) if run["end_time"] and run["auto_scheduled"]]

    wait_for(lambda: any(run["state_name"] == "Completed" for run in ticks()), 300, "the first round")
    record = RunRecord(str(out))
    assert record.rounds == [0, 1] and champion() == record.best() == (before := record.best())
    shell(change_rate)  # its schedule is the nightly one
    wait_for(lambda: not any(run["state_type"] in ("RUNNING", "PENDING") for run in cluster.runs(out)))
    assert tick() == "Skipped" and re.search(rf"{out} +0 2 \* \* \* +active", cluster.command("schedules").stdout)

    shell(append)
    assert tick() == "Completed"
    record.refresh()
    assert len({tree.problem for tree in record.trees(2)} & {problem.key for problem in fresh[48:72]}) >= 20
    assert [record.require(n, "train").settings["train.learning_rate"] == 2e-2 for n in (1, 2)] == [False, True]
    shown = shell(status)
    assert "From round 2: train.learning_rate is 0.02" in shown.stdout and "cannot become the champion" in shown.stderr
    assert not record.may_be_best(2) and champion() == before
    [child] = client.search_runs(
        [client.get_experiment_by_name("mcts-dpo").experiment_id], "tags.changed LIKE '%0.02%'"
    )
    assert child.info.run_name == "tickets round 2"
    shell(go_back.replace("@0", "@2"))
    assert champion() == 2
    shell(unpin)
    assert champion() == before
    assert str(out) not in cluster.command("schedules", "--remove", out).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "run", "--cron", "nightly"], "not a cron expression"),
        (["--out", "run", "--cron", ""], "not a cron expression"),
        (["--out", "run", "--cron", "0 2 * * *", "--interval", "0"], "not both"),
        (["--cron", "0 2 * * *"], "a schedule needs"),
    ],
)
def test_a_bad_schedule_is_refused(flow, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    assert message in flow("deploy", "smoke", *flags, code=2).err


def test_a_run_survives_s3_and_mlflow_going_away(cluster, warmed, smoke, s3, mlflow_server):
    out = copied_to_s3(warmed, "s3://runs/outage")
    record, flow_run = RunRecord(out), cluster.start(out, ["flow.retry_seconds=4", "flow.retries=6"])

    def has(number, stage):
        with suppress(StoreError):
            record.refresh()
        return record.get(number, stage)

    mlflow_server.stop()
    wait_for(lambda: has(1, "pairs"))
    s3.stop()
    time.sleep(20)
    s3.start()
    wait_for(lambda: has(2, "search"), 400)
    mlflow_server.start()
    assert cluster.ending(flow_run)["type"] == "COMPLETED"
    log = json.dumps(cluster.call("/logs/filter", {"logs": {"flow_run_id": {"any_": [flow_run]}}}))
    assert "MLflow is not up to date" in log and "will be tried again" in log
    cluster.command("run", "--out", out)  # in case the run ended before MLflow was back
    record.refresh()
    assert outcome(record) == outcome(smoke)
    assert_mirrored_once(cluster, record)


def trainers():
    """Ranks, which are forks of the process that imported the trainer."""
    found = []
    for process in marked_processes("training"):
        with suppress(psutil.Error):
            words, parent = process.cmdline(), process.parent()
            found += [process] * bool("infra.trainer.rank" in words and parent and parent.cmdline() == words)
    return found


def test_a_killed_workers_stage_runs_anew_and_a_restarted_parent_rejoins_it(cluster, warmed, smoke):
    settings = ["rounds=1", "flow.pools.train=training", "flow.retry_seconds=1", "tracking.enabled=false"]
    first = cluster.start(warmed, settings)
    wait_for(lambda: any(warmed.glob("scratch/weights-0001-train/*/round-1/job.json")), what="a trainer")
    kill(cluster.workers["training"])
    wait_for(lambda: len(cluster.runs(warmed, stage="train")) == 2, what="a second attempt")
    # With no worker on its pool, that attempt is still waiting when its parent dies.
    psutil.Process(json.loads((warmed / "leases/run.json").read_text())["pid"]).kill()
    assert cluster.ending(first)["type"] == "CRASHED"
    second = cluster.start(warmed, settings)
    wait_for(
        lambda: (
            "runs on the pool"
            in json.dumps(cluster.call("/logs/filter", {"logs": {"flow_run_id": {"any_": [second]}}}))
        )
    )
    cluster.start_worker("training")
    assert cluster.ending(second)["type"] == "COMPLETED"
    assert [run["state_type"] for run in cluster.runs(warmed, stage="train")] == ["CRASHED", "COMPLETED"]
    assert RunRecord(str(warmed)).validation_scores()[1] == smoke.validation_scores()[1]


def test_cancelling_stops_every_child_process(cluster, warmed):
    flow_run = cluster.start(
        warmed, ["flow.pools.train=training", "train.epochs=100000", "search.problems=8", "tracking.enabled=false"]
    )
    running = wait_for(trainers, what="a trainer")
    cluster.command("flow-run", "cancel", flow_run, program="prefect")
    assert cluster.ending(flow_run)["type"] == "CANCELLED"
    wait_for(lambda: not trainers() and not any(process.is_running() for process in running), 120, "the trainer to end")
    wait_for(lambda: [run["state_type"] for run in cluster.runs(warmed, stage="train")] == ["CANCELLED"], 120)


def test_up_starts_everything_on_loopback_and_ctrl_c_stops_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MCTS_DPO_HOME", str(tmp_path))
    monkeypatch.setenv(MARK, str(tmp_path))
    ports = ["--prefect-port", str(free_port()), "--mlflow-port", str(free_port())]
    with psutil.Popen(
        [BIN / "mcts-dpo", "up", "--pool", "only", "--pool", "gpu", *ports], stdout=subprocess.PIPE, text=True
    ) as up:
        try:
            prefect, tracking = re.findall(r"http://\S+", up.stdout.readline() + up.stdout.readline())
            assert answers(f"{prefect}/api/deployments/name/mcts-dpo/run") and answers(tracking)
            assert re.search(r"/#/experiments/\d+/runs$", tracking)
            workers = [" ".join(p.cmdline()) for p in up.children(recursive=True) if "worker" in p.cmdline()]
            assert {("--limit 1" in words, "--pool gpu" in words) for words in workers} == {
                (False, False),
                (True, True),
            }
            sockets = [
                c for child in up.children(recursive=True) for c in child.net_connections() if c.status == "LISTEN"
            ]
            assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}
        finally:
            up.send_signal(signal.SIGINT)
    assert up.returncode == 0
    wait_for(lambda: not marked_processes(tmp_path), 20, "every server to end")


def test_a_wheel_runs_the_users_tasks_py_on_two_ranks_of_a_pool(cluster, smoke, tmp_path):
    program, folder = installed("wheel", tmp_path), tmp_path / "work"
    folder.mkdir()
    recipe = (ROOT / "examples/everything.yaml").read_text()
    source = "\n".join((ROOT / name).read_text() for name in sorted(set(re.findall(r"examples/\w+\.py", recipe))))
    (folder / "tasks.py").write_text(source)
    recipe = re.sub(r"examples/\w+\.py", "tasks", recipe)
    (folder / "mine.yaml").write_text(recipe.replace("tasks:simpo", "tasks.py:simpo"))
    words = ["run", "mine.yaml", "--out", "s3://runs/own", f"model={smoke.address}@0", "trainer.ranks=2", POOLS[1]]
    options = {"program": program, "cwd": folder, "env": cluster.environment | {"PYTHONPATH": "."}}
    done = command(*words, **options)
    assert_learned(record := RunRecord("s3://runs/own"))
    assert record.require(1, "train").details["layout"]["ranks"] == 2 and "not up to date" not in done.stderr
    (folder / "tasks.py").write_text(source.replace("gamma: float = 0.5", "gamma: float = 1"))
    assert "the file of tasks.py:simpo has changed" in command(*words, "rounds=2", code=2, **options).stderr


def test_a_sweep_runs_as_a_deployment_and_side_by_side_where_there_are_workers(cluster, smoke, tmp_path):
    grid = [f"model={smoke.address}@0", "warm_start.problems=0", "rounds=1", "search.problems=8", "train.beta=0.1,0.3"]
    grid += [*POOLS, "flow.pools.evaluate=sampling", "tracking.enabled=false"]
    given = ["recipe=smoke", f"out={tmp_path}", f"overrides={json.dumps(grid)}"]
    words = [word for parameter in given for word in ("-p", parameter)]
    cluster.command(
        "deployment", "run", "mcts-dpo/sweep", *words, "--watch", "--watch-interval", "2", program="prefect"
    )
    rows = json.loads((tmp_path / "sweep.json").read_text())
    assert [row["settings"] for row in rows] == ["train.beta=0.1", "train.beta=0.3"]
    first, second = (RunRecord(str(header.parent)) for header in sorted(tmp_path.glob("*/run.json")))
    assert (
        second.require(0, "prepare").time < first.require(1, "train").time and outcome(first)[0] == outcome(second)[0]
    )


def test_a_stage_that_no_worker_takes_is_reported_and_can_be_sent_to_another_pool(cluster, warmed, flow, monkeypatch):
    cluster.command("deploy", "--pool", "parents", "--pool", "empty")
    monkeypatch.setattr(pools, "UNCLAIMED_SECONDS", 0)

    def die(text, *arguments):
        raise SystemExit(text % arguments)

    settings = ["search", "--out", warmed, "search.problems=2", "tracking.enabled=false"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No worker has taken round 1 search"):
        patch.setattr(pools.log, "warning", die)
        flow(*settings, "flow.pools.search=empty")
    flow(*settings, "flow.pools.search=sampling")
    assert [run["state_type"] for run in cluster.runs(warmed, shard=0)] == ["SCHEDULED", "COMPLETED"]
