import pytest

from infra.runs.record import RunRecord
from tests.support.installs import installed
from tests.support.needs import ROOT
from tests.support.runs import command, outcome

pytestmark = pytest.mark.slow


def test_an_install_from_git_runs_smoke(tmp_path, smoke, prefect_url):
    """test_deployments.py runs one from a wheel."""
    options = {"program": installed("git", tmp_path), "cwd": tmp_path, "env": {"PREFECT_API_URL": prefect_url}}
    done = command("run", "smoke", "--out", "run", **options)
    assert outcome(RunRecord(str(tmp_path / "run"))) == outcome(smoke) and "MLflow is not up to date" not in done.stderr


@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_sglangs_lock_resolves_as_it_stands_and_names_the_release_that_the_tests_run(python):
    def pins(text):
        return {line for line in text.splitlines() if not line.startswith("#")}

    lock = ROOT / "infra/deploy/sglang.txt"
    resolved = command("pip", "compile", lock, "--python-version", python, "--no-header", "--no-annotate", program="uv")
    assert pins(resolved.stdout) == pins(lock.read_text())
    tested = pins((ROOT / "tests/sglang_cpu/requirements.txt").read_text())
    assert any(pin.startswith("sglang==") for pin in tested & pins(lock.read_text()))
