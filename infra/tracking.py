"""MLflow, through operations that are safe to repeat."""

import json
import logging
import math
import os
import re
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from filelock import FileLock

from infra.home import home
from mcts_core.config import TrackingConfig
from mcts_core.errors import UserError

KEY_TAG = "mcts_dpo.key"
CHAMPION = "champion"
# What is missed is logged later from the store, so waiting for an absent server gains nothing. And a repeated
# request could create a run or a version twice.
_IMPATIENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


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
                experiment.experiment_id if experiment else self.client.create_experiment(config.experiment, artifacts)
            )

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

    def create_run(self, key: str, name: str, parent: str | None = None) -> Any:
        tags = {KEY_TAG: key} | ({"mlflow.parentRunId": parent} if parent else {})
        return self.client.create_run(self.experiment, run_name=name, tags=tags)

    def log_params(self, run: Any, params: Mapping[str, Any]) -> None:
        """MLflow refuses to change a parameter, so one that it already has is left as it is."""
        from mlflow.entities import Param

        new = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in params.items()
            if key not in run.data.params
        }
        for batch in _batches((Param(key, value) for key, value in new.items()), 100):
            self.client.log_batch(run.info.run_id, params=batch)
        run.data.params.update(new)

    def log_metrics(self, run: Any, points: Iterable[tuple[int, Mapping[str, Any]]], time: float) -> None:
        """MLflow drops a point only if its timestamp repeats too, so `time` must come from the store."""
        from mlflow.entities import Metric

        metrics = (
            Metric(re.sub(r"[^\w./ -]|\.{2,}", "_", name, flags=re.ASCII)[:250], float(value), int(time * 1000), step)
            for step, figures in points
            for name, value in figures.items()
            if isinstance(value, int | float) and math.isfinite(value)
        )
        for batch in _batches(metrics, 1000):
            self.client.log_batch(run.info.run_id, metrics=batch)

    def log_table(self, run: Any, name: str, rows: list[dict[str, Any]]) -> None:
        """Written whole, because MLflow's own `log_table` appends."""
        table = {"columns": list(rows[0]) if rows else [], "data": [list(row.values()) for row in rows]}
        self.client.log_text(run.info.run_id, json.dumps(table), name)
        listed = json.loads(run.data.tags.get("mlflow.loggedArtifacts", "[]"))
        if (entry := {"path": name, "type": "table"}) not in listed:
            self.set_tag(run, "mlflow.loggedArtifacts", json.dumps([*listed, entry]))

    def set_tag(self, run: Any, key: str, value: str) -> None:
        if run.data.tags.get(key) != value:
            self.client.set_tag(run.info.run_id, key, value)
            run.data.tags[key] = value

    def versions(self, model: str) -> dict[tuple[str, str], Any]:
        """A registered model's versions, by run id and address: a round that is redone has a new address."""
        if not self.client.search_registered_models(f"name = '{model}'"):
            self.client.create_registered_model(model)
        return {(v.run_id, v.tags.get("address")): v for v in self.client.search_model_versions(f"name = '{model}'")}

    def register(self, model: str, run: Any, address: str) -> Any:
        """Weights stay in the store. A server refuses a local path as a source, so there it gets a pointer to it."""
        source = address
        if self.remote and not address.startswith("s3://"):
            self.client.log_dict(run.info.run_id, {"address": address}, "model/address.json")
            source = f"runs:/{run.info.run_id}/model"
        return self.client.create_model_version(model, source, run.info.run_id, tags={"address": address})

    def link(self, run: Any) -> str | None:
        host = re.sub(r"//[^/@]*@", "//", self.uri.rstrip("/"))
        return f"{host}/#/experiments/{self.experiment}/runs/{run.info.run_id}" if self.remote else None
