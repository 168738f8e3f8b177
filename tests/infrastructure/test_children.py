"""What the programs that we start inherit from us."""

import asyncio
import json
import resource
import sys
from types import SimpleNamespace

import pytest

from infra.engines.sglang import client
from infra.engines.sglang.server import Server
from infra.trainer import launch
from mcts_core.config import EngineConfig, TrainerConfig
from mcts_core.errors import EngineError

SHOW = [sys.executable, "-c", "import json, os; print(json.dumps(list(os.environ)))"]


def test_sglang_does_not_get_the_trainers_allocator_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    with Server(EngineConfig(command=SHOW), tmp_path).child as child:
        child.process.wait()
        names = json.loads(child.log.read_text())
    assert "SGLANG_ADMIN_API_KEY" in names and "PYTORCH_CUDA_ALLOC_CONF" not in names


def test_deepspeeds_launcher_gets_no_password_to_put_on_a_command_line(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "opensesame")
    monkeypatch.setattr(launch, "python_module", lambda _: SHOW)
    monkeypatch.setattr(launch, "_log", lambda _: tmp_path / "log")
    with launch._hostfile_ranks(SimpleNamespace(trainer=TrainerConfig(hostfile="hosts")), tmp_path) as have_ended:
        while not have_ended():
            pass
        names = json.loads((tmp_path / "log").read_text())
    assert "PYTHONSAFEPATH" in names and "MLFLOW_TRACKING_PASSWORD" not in names


def test_the_client_may_open_as_many_sockets_as_the_system_allows(monkeypatch):
    monkeypatch.setattr(client, "ATTEMPTS", 0)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard - 1), hard))

    async def begin():
        engine = client.SGLangEngine(EngineConfig())
        with pytest.raises(EngineError):
            await engine._request("", "/ready")
        await engine.close()

    asyncio.run(begin())
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == hard
