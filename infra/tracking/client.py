"""MLflow, through operations that are safe to repeat."""

import json
import logging
import math
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock

from infra.machine.home import home
from infra.processes.children import redact
from infra.runs.manifest import Header
from mcts_core.config import TrackingConfig
from mcts_core.config.secrets import without_secrets
from mcts_core.errors import UserError
from mcts_core.seeds import fingerprint

KEY_TAG, STORE_TAG = "mcts_dpo.key", "store"
CHAMPION = "champion"
# Without it, MLflow opens an experiment on its page for traces, which shows no runs.
KIND = {"mlflow.experimentKind": "custom_model_development"}
_TIMEOUT, SLOWEST_UPLOAD = "MLFLOW_HTTP_REQUEST_TIMEOUT", 1 << 20  # bytes a second
# What is missed is logged later from the store, so waiting for an absent server gains nothing. And a repeated
# request could create a run or a version twice.
_IMPATIENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    _TIMEOUT: "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
_importing = threading.Lock()
_PROXIED = "mlflow-artifacts:/"


def local_uri() -> str:
    return f"sqlite:///{home() / 'mlflow.db'}"


def tracking_uri(config: TrackingConfig) -> str:
    return config.uri or os.environ.get("MLFLOW_TRACKING_URI") or local_uri()


def _batches(items: Iterable[Any], size: int) -> Iterable[list[Any]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def _import_mlflow() -> Any:
    for name, value in _IMPATIENT.items():
        os.environ.setdefault(name, value)
    with _importing:  # two threads that import it at once can each see half of it
        import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    return mlflow


def check_tracking(config: TrackingConfig) -> str:
    """Raise if MLflow cannot be used, else say where it is. Nothing is created."""
    if (uri := tracking_uri(config)) != local_uri() or (home() / "mlflow.db").exists():
        _find_experiment(_import_mlflow().MlflowClient(uri, uri), config.experiment)
    return re.sub(r"//[^/@]*@", "//", uri)


def _find_experiment(client: Any, name: str) -> Any:
    experiment = client.get_experiment_by_name(name)
    if experiment and experiment.lifecycle_stage != "active":
        raise UserError(f"the MLflow experiment {name} is deleted; restore it, or set tracking.experiment")
    return experiment


def metric_name(*parts: str) -> str:
    """MLflow takes letters of any script, but not every sign, and nothing that a path would lose, such as `..`."""

    def safe(part: str) -> str:
        kept = re.sub(r"[^\w .-]|\.(?=\.)|^\.$", "_", part)[:60]
        return kept if kept == part != "" else f"{kept}_{fingerprint(part)[:4]}"

    return "/".join(map(safe, parts))[:250]


def owner_of(identity: str, header: Header) -> str:
    """The key of a run's parent in MLflow. Its children's keys add the round."""
    return identity + (f"+{header['redone']}" if header.get("redone") else "")


def describe_failure(error: Exception) -> tuple[str, bool]:
    """The cause, and whether it is a refusal, which waiting will not heal."""
    text = re.sub(r"//[^/@\s]*@", "//", redact(" ".join(str(error).split())))[:300]
    status = getattr(error, "get_http_status_code", lambda: 500)()
    said = re.search(r"error code (\d{3})", text)
    status = int(said[1]) if said else status
    refused = isinstance(error, UserError | PermissionError) or (400 <= status < 500 and status not in (408, 429))
    return text or type(error).__name__, refused


class Tracker:
    def __init__(self, config: TrackingConfig) -> None:
        mlflow = _import_mlflow()
        self.uri = tracking_uri(config)
        self.remote = self.uri.startswith("http")
        with FileLock(home() / "mlflow.lock"):  # two processes must not create the schema, or the experiment, at once
            self.client = mlflow.MlflowClient(self.uri, self.uri)
            experiment = _find_experiment(self.client, config.experiment)
            artifacts = (home() / "mlartifacts").as_uri() if self.uri == local_uri() else None
            self.experiment = (
                experiment.experiment_id
                if experiment
                else self.client.create_experiment(config.experiment, artifacts, KIND)
            )
        if experiment and not KIND.keys() <= experiment.tags.keys():
            self.client.set_experiment_tag(self.experiment, *next(iter(KIND.items())))

    def runs(self, owner: str) -> dict[str, Any]:
        """The MLflow runs whose key begins with `owner`, by key."""
        found: dict[str, Any] = {}
        page = None
        while page is None or page.token:
            page = self.client.search_runs(
                [self.experiment], f"tags.`{KEY_TAG}` LIKE '{owner}%'", page_token=page and page.token
            )
            found |= {run.data.tags[KEY_TAG]: run for run in page}
        return found

    def identity(self, header: Header, address: str) -> str:
        """A run's id, unless MLflow has that from another place: a copy must not write over its original."""
        places = {run.data.tags.get(STORE_TAG, address) for run in self.runs(header["id"]).values()}
        return header["id"] if places <= {address} else fingerprint(header["id"], address)

    def parent_of(self, header: Header, address: str) -> Any:
        """None until the run has first been mirrored."""
        owner = owner_of(self.identity(header, address), header)
        return self.runs(owner).get(owner)

    def create_run(self, key: str, name: str, tags: dict[str, str], started: float | None = None) -> Any:
        tags = tags | {KEY_TAG: key}
        return self.client.create_run(self.experiment, started and int(1000 * started), tags, name)

    def end(self, run: Any, state: str, seconds: float) -> None:
        """Its duration is the time that its stages took, without the pauses between a schedule's ticks."""
        if state == "RUNNING":
            self.client.update_run(run.info.run_id, status=state)
        else:
            self.client.set_terminated(run.info.run_id, state, run.info.start_time + int(1000 * seconds))

    def _own_folder(self, run: Any) -> Path | None:
        """Where `up`'s server keeps a run's files. Without that server, MLflow cannot write to them."""
        proxied = self.uri == local_uri() and run.info.artifact_uri.startswith(_PROXIED)
        return home() / "mlartifacts" / run.info.artifact_uri.removeprefix(_PROXIED) if proxied else None

    def log_folder(self, run: Any, folder: Path, name: str = "") -> None:
        if own := self._own_folder(run):
            shutil.copytree(folder, own / name, copy_function=shutil.copyfile, dirs_exist_ok=True)
            return
        # A server in front of S3 answers only when it has passed the whole file on. MLflow has no timeout for one call.
        usual, largest = os.environ[_TIMEOUT], max((f.stat().st_size for f in folder.rglob("*")), default=0)
        if extra := largest // SLOWEST_UPLOAD:
            os.environ[_TIMEOUT] = str(int(usual) + extra)
        try:
            self.client.log_artifacts(run.info.run_id, str(folder), name or None)
        finally:
            if extra:
                os.environ[_TIMEOUT] = usual

    def log_text(self, run: Any, name: str, text: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, "utf-8")
            self.log_folder(run, Path(folder))

    def remove_folder(self, run: Any, name: str) -> None:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        place = str(self._own_folder(run) or run.info.artifact_uri)
        get_artifact_repository(place, tracking_uri=self.uri).delete_artifacts(name)

    def log_params(self, run: Any, params: Mapping[str, Any]) -> None:
        """MLflow refuses to change a parameter, so one that it already has is left as it is."""
        from mlflow.entities import Param

        new = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in without_secrets(params).items()
            if key not in run.data.params
        }
        for batch in _batches((Param(key, value) for key, value in new.items()), 100):
            self.client.log_batch(run.info.run_id, params=batch)
        run.data.params.update(new)

    def log_metrics(self, run: Any, points: Iterable[tuple[int, Mapping[str, Any]]], time: float) -> None:
        """MLflow drops a point only if its timestamp repeats too, so `time` must come from the store."""
        from mlflow.entities import Metric

        metrics = (
            Metric(metric_name(*name.split("/")), float(value), int(time * 1000), step)
            for step, figures in points
            for name, value in figures.items()
            if isinstance(value, int | float) and math.isfinite(value)
        )
        for batch in _batches(metrics, 1000):
            self.client.log_batch(run.info.run_id, metrics=batch)

    def log_table(self, run: Any, name: str, rows: list[dict[str, Any]]) -> None:
        """Written whole, because MLflow's own `log_table` appends."""
        table = {"columns": list(rows[0]) if rows else [], "data": [list(row.values()) for row in rows]}
        self.log_text(run, name, json.dumps(table))
        listed = json.loads(run.data.tags.get("mlflow.loggedArtifacts", "[]"))
        if (entry := {"path": name, "type": "table"}) not in listed:
            self.set_tag(run, "mlflow.loggedArtifacts", json.dumps([*listed, entry]))

    def log_datasets(self, run: Any, sets: Mapping[str, tuple[str, str]], address: str) -> None:
        """`sets` gives the name and the checksum of each use's problems, which are stored at `address`."""
        from mlflow.entities import Dataset, DatasetInput, InputTag

        source = json.dumps({"uri": address})
        inputs = [
            DatasetInput(Dataset(name[:200], checksum[:16], "local", source), [InputTag("mlflow.data.context", use)])
            for use, (name, checksum) in sets.items()
        ]
        self.client.log_inputs(run.info.run_id, inputs)

    def set_tag(self, run: Any, key: str, value: str) -> None:
        if run.data.tags.get(key) != value:
            self.client.set_tag(run.info.run_id, key, value)
            run.data.tags[key] = value

    def versions(self, model: str) -> dict[tuple[str, str], Any]:
        """A registered model's versions, by run id and address: a round that is redone has a new address."""
        if not self.client.search_registered_models(f"name = '{model}'"):
            self.client.create_registered_model(model)
        return {(v.run_id, v.tags.get("address")): v for v in self.client.search_model_versions(f"name = '{model}'")}

    def register(self, model: str, run: Any, tags: dict[str, str]) -> Any:
        """Make a version of the run's `model` folder."""
        tags = tags | {"loads": "pyfunc"}
        return self.client.create_model_version(model, f"{run.info.artifact_uri}/model", run.info.run_id, tags=tags)

    def champion(self, model: str) -> Any:
        """The version that has the alias, or None."""
        version = self.client.get_registered_model(model).aliases.get(CHAMPION)
        return self.client.get_model_version(model, str(version)) if version else None

    def link(self, run: Any = None) -> str | None:
        """To a run, or to the table of all."""
        host = re.sub(r"//[^/@]*@", "//", self.uri.rstrip("/"))
        page = f"runs/{run.info.run_id}" if run else "runs"
        return f"{host}/#/experiments/{self.experiment}/{page}" if self.remote else None
