"""Prefect and MLflow servers on this machine, bound to loopback, with their data in the home folder."""

from collections.abc import Callable

from filelock import FileLock

from infra.machine.home import home
from infra.processes.children import Child, python_module
from infra.tracking.client import local_uri

START_SECONDS = 300


def start_prefect(port: int, ui: bool = False, meanwhile: Callable[[], None] = lambda: None) -> tuple[Child, str]:
    """The server, and its API's address. `meanwhile` runs while it starts."""
    url = f"http://127.0.0.1:{port}/api"
    environment = {
        "PREFECT_HOME": str(home() / "prefect"),
        "PREFECT_API_URL": url,
        "PREFECT_SERVER_UI_ENABLED": str(ui),
        "PREFECT_SERVER_DATABASE_TIMEOUT": "60",  # else a busy SQLite answers 503
        # Leases in memory would crash every flow that holds one when the server restarts.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    }
    command = [*python_module("prefect"), "server", "start", "--host", "127.0.0.1", "--port", str(port)]
    with FileLock(home() / "prefect.lock"):  # two servers must not migrate one database at once
        server = Child(command, home() / "logs" / f"prefect-{port}.log", environment)
        meanwhile()
        server.wait_until_answers(f"{url}/ready", "Prefect", START_SECONDS)
    return server, url


def start_mlflow(port: int) -> tuple[Child, str]:
    url = f"http://127.0.0.1:{port}"
    command = [*python_module("mlflow"), "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", local_uri(), "--artifacts-destination", (home() / "mlartifacts").as_uri()]
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with FileLock(home() / "mlflow.lock"):
        server = Child(command, home() / "logs" / f"mlflow-{port}.log", environment)
        server.wait_until_answers(f"{url}/health", "MLflow", START_SECONDS)
    return server, url


def start_worker(pool: str, api_url: str, environment: dict[str, str], limit: int | None = None) -> Child:
    command = [*python_module("prefect"), "worker", "start", "--pool", pool, "--type", "process"]
    command += ["--limit", str(limit)] if limit else []
    settings = {"PREFECT_API_URL": api_url, "PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_WORKER_PREFETCH_SECONDS": "2"}
    return Child(command, home() / "logs" / f"worker-{pool}.log", settings | environment)
