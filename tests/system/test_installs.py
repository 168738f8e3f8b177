import pytest

from infra.runs.record import RunRecord
from tests.support.installs import installed
from tests.support.runs import command, outcome

pytestmark = pytest.mark.slow


def test_an_install_from_git_runs_smoke(tmp_path, smoke, prefect_url):
    """test_deployments.py runs one from a wheel."""
    options = {"program": installed("git", tmp_path), "cwd": tmp_path, "env": {"PREFECT_API_URL": prefect_url}}
    done = command("run", "smoke", "--out", "run", **options)
    assert outcome(RunRecord(str(tmp_path / "run"))) == outcome(smoke) and "MLflow is not up to date" not in done.stderr
