"""Real servers on loopback, each started once."""

import os
import shutil
import socket
import time
from contextlib import suppress

import boto3
import psutil
import pytest

from infra.engines.sglang.server import on_loopback
from infra.machine.home import home
from infra.processes import services
from infra.processes.children import Child, answers, free_port
from tests.support.needs import ROOT, require

ADMIN_KEY = "planted-admin-key-0815"


def wait_for(condition, seconds=240, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return result


def kill_tree(pid):
    """SIGKILL everything that a child of ours runs."""
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def kill(child):
    kill_tree(child.process.pid)
    child.stop()


def sglang_command():
    environment = ROOT / ".cache/sglang"
    require((environment / "bin/python").exists(), "SGLang's environment (`make test` makes it)")
    return [str(ROOT / "tests/sglang_cpu/start.sh"), str(environment)]


@pytest.fixture(scope="session")
def sglang_url(tiny):
    port = free_port()
    command = [*sglang_command(), "--model-path", str(tiny), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--chat-template", "chatml", "--admin-api-key", ADMIN_KEY, "--sleep-on-idle"]
    environment = {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1"} | on_loopback(home() / "servers/sglang.rendezvous")
    with Child(command, home() / "servers/sglang.log", environment) as server, pytest.MonkeyPatch.context() as patch:
        server.wait_until_answers(f"http://127.0.0.1:{port}/ready", "SGLang", 600)
        patch.setenv("SGLANG_ADMIN_API_KEY", ADMIN_KEY)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="session")
def prefect_url():
    server, url = services.start_prefect(free_port())
    with server:
        yield url


class Mlflow:
    def __init__(self):
        self.port = free_port()
        self.start()

    def start(self):
        self.server, self.url = services.start_mlflow(self.port)

    def stop(self):
        kill(self.server)


@pytest.fixture(scope="session")
def mlflow_server():
    server = Mlflow()
    yield server
    server.server.stop()


def _port_pair():
    """SeaweedFS also listens 10,000 above each of its ports."""
    for port in range(11000 + os.getpid() % 5000, 22000):
        with suppress(OSError), socket.socket() as low, socket.socket() as high:
            low.bind(("127.0.0.1", port))
            high.bind(("127.0.0.1", port + 10000))
            yield port


class Seaweed:
    def __init__(self, folder):
        program = require(shutil.which("weed", path=f"{ROOT}/.cache/seaweedfs/bin:{os.environ['PATH']}"), "SeaweedFS")
        free = _port_pair()
        ports = {name: next(free) for name in ("master", "volume", "filer", "s3")}
        free.close()
        self.url, self.volume_url = (f"http://127.0.0.1:{ports[name]}" for name in ("s3", "volume"))
        self.command = [program, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        self.command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256"]
        self.command += ["-volume.max=50", "-volume.preStopSeconds=0", *(f"-{k}.port={p}" for k, p in ports.items())]
        self.command += ["-volume.minFreeSpace=100MiB"]  # by default it refuses writes with 1% of the disk left
        self.start()

    def start(self):
        self.server = Child(self.command, home() / "servers/seaweedfs.log")
        client = boto3.client("s3", endpoint_url=self.url)

        def takes_writes():
            with suppress(Exception):
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket="runs")
                return answers(f"{self.volume_url}/status") and client.put_object(Bucket="runs", Key="up", Body=b"1")

        wait_for(takes_writes, what="SeaweedFS")

    def stop(self):
        kill(self.server)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """It ends with its module, since a SeaweedFS that has been restarted can spin a core for as long as it lives."""
    server = Seaweed(tmp_path_factory.mktemp("seaweedfs"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server
    server.stop()
