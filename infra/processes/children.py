"""Child processes that cannot outlive this one."""

import os
import re
import resource
import secrets
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import BinaryIO, Self

from mcts_core.errors import MctsDpoError

SUPERVISOR = Path(__file__).with_name("supervisor.py")
QUIET_PORTS = range(10000, 32768)
_SECRET_NAME = re.compile("KEY|SECRET|TOKEN(?!IZ)|PASSWORD")
_LIKE_A_KEY = re.compile(r"(?![/~.])\S{12,}")


def redact(text: str, environment: Mapping[str, str] = os.environ) -> str:
    """Blank out the value of every environment variable that is named like a secret."""
    for name, value in environment.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return text


def secret_variables(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The environment variables that are named like a secret. A path, or a value as short as a word, is none."""
    named = ((name, value) for name, value in environment.items() if _SECRET_NAME.search(name))
    return {name: value for name, value in named if _LIKE_A_KEY.fullmatch(value)}


def secret_in(text: str) -> str | None:
    """The name of a secret variable whose value the text holds."""
    return next((name for name, value in secret_variables().items() if value in text), None)


def allow_many_files() -> None:
    """Each request or episode in flight is an open socket, and a large run passes the usual soft limit of 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def free_port() -> int:
    """A port for a server that may take minutes to bind it. The kernel gives none of these to outgoing connections."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := secrets.choice(QUIET_PORTS)))
            return port


# Else gloo and NCCL, which connect the ranks of one machine, listen on its outward interface.
RANKS_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def python_module(name: str) -> list[str]:
    """`-P` keeps the working folder off the import path, where a user's `tasks.py` would hide ours."""
    return [sys.executable, "-P", "-m", name]


def answers(url: str, seconds: float = 5) -> bool:
    local = url.startswith("http://127.0.0.1")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if local else None))
    try:
        with opener.open(url, timeout=seconds):
            return True
    except (OSError, HTTPException):  # whatever else has the port may not speak HTTP
        return False


def child_environment(changes: Mapping[str, str | None]) -> dict[str, str]:
    """A change to None takes the variable out."""
    environment = {name: value for name, value in {**os.environ, **changes}.items() if value is not None}
    # An environment that was never activated still needs its own programs, such as `prefect` and `ninja`.
    return environment | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{environment.get('PATH', '')}"}


def open_log(log: Path) -> BinaryIO:
    log.parent.mkdir(parents=True, exist_ok=True)
    return os.fdopen(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb")


@dataclass(frozen=True)
class Command:
    """What a process runs, where its output goes, and its whole environment."""

    words: Sequence[str]
    log: Path
    environment: Mapping[str, str]

    def tail(self, lines: int = 15) -> str:
        return redact("\n".join(self.log.read_text(errors="replace").splitlines()[-lines:]), self.environment)


class Child:
    """Its output goes to a file: a child that inherits our pipes keeps a crashed Prefect run in Running."""

    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        environment: Mapping[str, str | None] | None = None,
        descriptors: Sequence[int] = (),
        folder: Path | None = None,
    ) -> None:
        self.log, self.command = log, Command(command, log, child_environment(environment or {}))
        with open_log(log) as output:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", str(SUPERVISOR), *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=self.command.environment,
                start_new_session=True,
                pass_fds=descriptors,
                cwd=folder,
            )

    @property
    def exit_code(self) -> int | None:
        return self.process.poll()

    def tail(self, lines: int = 15) -> str:
        return self.command.tail(lines)

    def wait_until_answers(self, url: str, name: str, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not answers(url):
            if self.exit_code is not None or time.monotonic() > deadline:
                cause = f"did not start in {seconds:.0f} s" if self.exit_code is None else "exited as it started"
                self.stop()
                raise MctsDpoError(f"{name} {cause}. The end of {self.log}:\n{self.tail()}")
            time.sleep(0.1)

    def stop(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()
        self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
