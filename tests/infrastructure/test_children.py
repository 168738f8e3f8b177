"""What the programs that we start inherit from us."""

import asyncio
import json
import os
import resource
import subprocess
import sys
from types import SimpleNamespace

import pytest

from infra.engines.sglang import client, connection
from infra.engines.sglang.server import Server
from infra.processes.children import Child
from infra.processes.keeper import Note
from infra.trainer import launch
from mcts_core.config import EngineConfig, TrainerConfig
from mcts_core.errors import EngineError
from tests.support.services import wait_for

SHOW = [sys.executable, "-c", "import json, os; print(json.dumps(list(os.environ)))"]


def test_sglang_does_not_get_the_trainers_allocator_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    with Server.start(EngineConfig(command=SHOW), tmp_path).child as child:
        child.process.wait()
        names = json.loads(child.log.read_text())
    assert "SGLANG_HOST_IP" in names and "PYTORCH_CUDA_ALLOC_CONF" not in names


def test_deepspeeds_launcher_gets_no_password_to_put_on_a_command_line(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "opensesame")
    monkeypatch.setattr(launch, "python_module", lambda _: SHOW)
    monkeypatch.setattr(launch, "_log", lambda _: tmp_path / "log")
    job = SimpleNamespace(trainer=TrainerConfig(hostfile="hosts"), work=tmp_path)
    ranks = launch.HostfileRanks(job, tmp_path)
    names = json.loads(wait_for((tmp_path / "log").read_text))
    ranks.end(idle=True)
    assert "PYTHONSAFEPATH" in names and "MLFLOW_TRACKING_PASSWORD" not in names


def test_the_client_may_open_as_many_sockets_as_the_system_allows(monkeypatch):
    monkeypatch.setattr(connection, "ATTEMPTS", 0)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard - 1), hard))

    async def begin():
        engine = client.SGLangEngine(EngineConfig(command=SHOW))
        with pytest.raises(EngineError):
            await engine._request("", "/ready")
        await engine.close()

    asyncio.run(begin())
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == hard


def test_deepspeeds_launcher_does_not_start_in_a_folder_that_could_hide_our_packages(monkeypatch, tmp_path):
    monkeypatch.setattr(launch, "python_module", lambda _: [sys.executable, "-c", "import os; print(os.getcwd())"])
    monkeypatch.setattr(launch, "_log", lambda _: tmp_path / "log")
    ranks = launch.HostfileRanks(SimpleNamespace(trainer=TrainerConfig(hostfile="hosts"), work=tmp_path), tmp_path)
    assert wait_for((tmp_path / "log").read_text).strip() == str(tmp_path)
    ranks.end(idle=True)


def test_sglangs_memory_saver_finds_the_cuda_runtime_that_came_with_torch(tmp_path):
    (libraries := tmp_path / "lib/python3.12/site-packages/nvidia/cu13/lib").mkdir(parents=True)
    (libraries / "libcudart.so.13").touch()
    (program := tmp_path / "bin/python").parent.mkdir()
    program.write_text('#!/bin/sh\necho "$LD_LIBRARY_PATH $CUDA_VISIBLE_DEVICES"')
    program.chmod(0o700)
    with Server.start(EngineConfig(command=[str(program)]), tmp_path, ["2", "3"]).child as child:
        assert wait_for(child.log.read_text).endswith(f"{libraries} 2,3\n")


@pytest.mark.parametrize("end", ["the worker ends", "it has been idle too long", "a stage dies with it"])
def test_a_kept_child_outlives_its_starter_and_no_more_than_it_should(tmp_path, end):
    with Child(["sleep", "600"], tmp_path / "worker.log") as worker:
        kept, path = Child(["sleep", "600"], tmp_path / "kept.log"), tmp_path / "note"
        Note.take(path, worker.process.pid, 100).leave("here", [kept])
        with pytest.raises(subprocess.TimeoutExpired):
            kept.process.wait(2)
        note = Note.take(path, worker.process.pid, 100)
        assert note.text == "here" and Note.take(path, worker.process.pid, 100) is None
        note.file.close() if end == "a stage dies with it" else note.leave("here", [])
        if end == "the worker ends":
            worker.stop()
        if end == "it has been idle too long":
            os.utime(path, (0, 0))
        assert kept.process.wait(60) != 0
