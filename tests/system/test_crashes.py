import shutil
import signal
import subprocess
import sys

import pytest

from infra.runs.record import RunRecord
from tests.support.models import weight_gap
from tests.support.needs import ROOT, require
from tests.support.runs import BIN, MARK, command, marked_processes, outcome
from tests.support.services import wait_for

pytestmark = pytest.mark.slow

# test_saves.py tries hundreds of moments, with stand-ins. These are the ones at which a child process is at work.
MOMENTS = [
    "upload:checkpoint-200:1",  # while a checkpoint of the warm start is stored, with the trainer running
    "write:/trees/:20",
    "swap:commits/0001/search:1",  # after a stage's files, before its manifest
    "infra.engines.embedded.engine.EmbeddedEngine.load_weights:handover:1",
]


def test_sigkill_in_every_stage_loses_nothing_and_leaves_nothing(tmp_path, smoke, prefect_url, monkeypatch):
    out, logs = tmp_path / "run", []
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    monkeypatch.setenv(MARK, str(out))
    words = ["run", "smoke", "--out", str(out), "trainer.checkpoint_every=100", "tracking.enabled=false"]

    def trees():
        return {file: file.stat().st_mtime_ns for file in out.glob("partial/0001/search/*/trees/[0-9]*")}

    for moment in MOMENTS:
        before = trees()
        killed = subprocess.run(
            [sys.executable, ROOT / "tests/support/crash.py", moment, *words], capture_output=True, text=True
        )
        assert killed.returncode == -signal.SIGKILL, (moment, killed.stderr)
        wait_for(lambda: not marked_processes(out), 20, f"the children to end after {moment}")
        logs.append(killed.stderr)
        if "commits/0001/search" in moment:
            assert len(before) >= 15 and before.items() <= trees().items() and len(trees()) == 48
    command(*words)
    record = RunRecord(str(out))
    assert "resuming from a checkpoint" in logs[1]
    assert outcome(record) == outcome(smoke) and weight_gap(record.model(2), smoke.model(2)) < 1e-6
    assert all(len(list(stage.iterdir())) == 1 for stage in out.glob("rounds/*/*")) and not list(out.glob("scratch/*"))


def test_a_full_disk_is_named_and_the_last_round_stays_usable(warmed, prefect_url, tmp_path):
    """The trainer's scratch folder is a real file system of 600 kB."""
    require(shutil.which("bwrap"), "bubblewrap")
    (small := tmp_path / "small").mkdir()
    words = ["run", "smoke", "--out", warmed, "rounds=1", "search.problems=8", "tracking.enabled=false"]
    walls = ["--dev-bind", "/", "/", "--size", "600000", "--tmpfs", small, BIN / "mcts-dpo"]
    environment = {"PREFECT_API_URL": prefect_url}
    done = command(*walls, *words, f"flow.scratch_dir={small}", program=shutil.which("bwrap"), env=environment, code=1)
    assert "is full" in done.stderr and "tried again" not in done.stderr
    record = RunRecord(str(warmed))
    assert record.stored_rounds == [0] and record.model(0).is_dir()
    command(*words, env=environment)
    assert RunRecord(str(warmed)).stored_rounds == [0, 1]
