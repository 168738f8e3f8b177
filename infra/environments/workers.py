"""The processes in which a user's code plays episodes: a host that imports it, and a fork for each episode."""

import asyncio
import json
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from infra.environments.places import Places
from infra.environments.process import START_SECONDS, Process
from infra.machine.home import home
from infra.processes.children import Child, allow_many_files, python_module
from infra.sandbox import Bubblewrap
from mcts_core.config import Config
from mcts_core.errors import MctsDpoError
from mcts_core.plugins.finding import source_file
from mcts_core.seeds import fingerprint

LONGEST_REPLY = 1 << 28
IMPORTS_ANEW = ". Each imports your file anew, since that opens a file or a connection, or starts a thread"


class Workers:
    """Starts and ends them. Subclasses say what runs in them: tools, or an agent."""

    def __init__(
        self, config: Config, sandbox: Bubblewrap, settings: dict[str, Any], variables: Mapping[str, str] = {}
    ) -> None:
        """The host gets `settings` as its argument, and `variables` in its environment."""
        self.config, self._sandbox = config.environment, sandbox
        self._sandboxes = ThreadPoolExecutor(config.flow.grading_workers, "python")
        addresses = filter(None, [*settings.get("tools", ()), self.config.factory, self.config.agent])
        files = {address: str(source_file(address)) for address in addresses if source_file(address)}
        self._folder = Path(tempfile.mkdtemp(prefix="mcts-dpo-episodes-"))
        self._settings = settings | {"files": files, "folder": str(self._folder)}
        self._variables = {"OMP_NUM_THREADS": "1", **variables}
        self._host: tuple[Child, socket.socket] | None = None
        self.note_on_imports = ""
        """For the log, if every episode has to import the user's file again."""
        self.places = Places(self.config.episodes, home() / "locks" / f"episodes-{fingerprint(files)}")
        allow_many_files()

    @property
    def host(self) -> Child:
        """Started on first use, and again if it has died."""
        if self._host and self._host[0].exit_code is not None:
            self._stop_host()
        if not self._host:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            words = [*python_module("infra.environments.host"), str(theirs.fileno()), json.dumps(self._settings)]
            log = home() / "logs" / f"tools-{os.getpid()}-{secrets.token_hex(2)}.log"
            with theirs:
                self._host = Child(words, log, self._variables, [theirs.fileno()]), ours
        return self._host[0]

    async def ask_once(self, *request: str) -> Any:
        episode = await self.open()
        try:
            return await episode.ask(*request)
        finally:
            await episode.erase()

    async def open(self) -> Process:
        await self.places.take()
        try:
            return await self._fork(self.places.give_back)
        except BaseException:
            self.places.give_back()
            raise

    async def _fork(self, on_closed: Callable[[], None], is_watched: bool = False) -> Process:
        host, (ours, theirs) = self.host, socket.socketpair()
        assert self._host is not None
        self._folder.mkdir(mode=0o700, exist_ok=True)
        folder = tempfile.mkdtemp(prefix="episode-", dir=self._folder)
        try:
            with theirs:
                order = json.dumps([folder, is_watched]).encode()
                await asyncio.to_thread(socket.send_fds, self._host[1], [order], [theirs.fileno()])
            reader, writer = await asyncio.open_connection(sock=ours, limit=LONGEST_REPLY)
            if not (greeting := await asyncio.wait_for(reader.readline(), START_SECONDS)):
                raise ConnectionError
        except OSError:
            raise MctsDpoError(f"the episodes' process did not start. The end of {host.log}:\n{host.tail()}") from None
        worker = json.loads(greeting)
        if worker["imports_anew"]:
            self.note_on_imports = IMPORTS_ANEW
        shared = (self.config, self._sandbox, self._sandboxes, host.log)
        return Process(*shared, Path(folder), worker["pid"], reader, writer, on_closed)

    def _stop_host(self) -> None:
        if self._host:
            (child, line), self._host = self._host, None
            line.close()
            child.stop()
            if not child.log.stat().st_size:
                child.log.unlink()

    def close(self) -> None:
        self._sandboxes.shutdown(cancel_futures=True)
        self._stop_host()
        shutil.rmtree(self._folder, ignore_errors=True)
