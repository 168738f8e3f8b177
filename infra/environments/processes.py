"""An environment whose every episode is a process, so that a tool which hangs or crashes costs no other episode."""

import asyncio
import json
import os
import secrets
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psutil

from infra.environments import python_tool
from infra.machine.home import home
from infra.processes.children import Child, allow_many_files, python_module
from infra.sandbox import Bubblewrap
from mcts_core.config import Config
from mcts_core.config.environment import PYTHON
from mcts_core.environment import Call, Failure, Kit
from mcts_core.errors import MctsDpoError, PluginError, UserError
from mcts_core.plugins.finding import source_file
from mcts_core.text.tools import error

START_SECONDS = 120  # for imports, and the least for `reset` and `get_reward`
LONGEST_REPLY = 1 << 28


class Processes:
    def __init__(self, config: Config, sandbox: Bubblewrap) -> None:
        self.config, self.sandbox = config.environment, sandbox
        self.sandboxes = ThreadPoolExecutor(config.flow.grading_workers, "python")
        own, factory = [tool for tool in self.config.tools if tool != PYTHON], self.config.factory
        files = {
            address: str(source_file(address)) for address in filter(None, [*own, factory]) if source_file(address)
        }
        self._settings = {"tools": own, "factory": factory, "files": files, "views": bool(config.grading.function)}
        self._host: tuple[Child, socket.socket] | None = None
        self._kits: dict[str, Kit] = {}
        self._places, self._describing = asyncio.Semaphore(self.config.episodes), asyncio.Lock()
        allow_many_files()

    @property
    def host(self) -> Child:
        """Started on first use, and again if it has died."""
        if self._host and self._host[0].exit_code is not None:
            self._stop_host()
        if not self._host:
            ours, theirs = socket.socketpair()
            words = [*python_module("infra.environments.host"), str(theirs.fileno()), json.dumps(self._settings)]
            log = home() / "logs" / f"tools-{os.getpid()}-{secrets.token_hex(2)}.log"
            with theirs:
                self._host = Child(words, log, {"OMP_NUM_THREADS": "1"}, [theirs.fileno()]), ours
        return self._host[0]

    async def kits(self) -> dict[str, Kit]:
        """By the name that a row's `environment` gives, which is empty where there is one for all."""
        async with self._describing:
            if not self._kits:
                episode = await self.open()
                try:
                    described = await episode.ask("describe")
                finally:
                    episode.close()
                if PYTHON in self.config.tools:
                    await asyncio.to_thread(self.sandbox.check)
                self._kits = {name: self._completed(Kit(**kit)) for name, kit in described.items()}
        return self._kits

    def _completed(self, kit: Kit) -> Kit:
        schemas = [*([python_tool.SCHEMA] if PYTHON in self.config.tools else []), *kit.schemas]
        names = [schema["function"]["name"] for schema in schemas]
        if len(set(names)) < len(names):
            raise UserError(f"two tools have one name, among {', '.join(names)}")
        # A class that forbids branching knows of effects which whoever writes the config may not.
        branching = "never" if kit.branching == "never" else self.config.branching or kit.branching
        by_users_code = bool(kit.reward_name or self._settings["views"])
        return replace(kit, schemas=schemas, branching=branching, graded_by_us=not by_users_code)

    async def kit(self, row: Mapping[str, Any]) -> Kit:
        kits = await self.kits()
        if not (kit := kits.get("") or kits.get(str(row.get("environment")))):
            raise UserError(f"a row's `environment` must be one of {', '.join(kits)}, and is {row.get('environment')}")
        return kit

    async def open(self) -> "Process":
        await self._places.acquire()
        try:
            host, (ours, theirs) = self.host, socket.socketpair()
            assert self._host is not None
            with theirs:
                await asyncio.to_thread(socket.send_fds, self._host[1], [b"."], [theirs.fileno()])
            reader, writer = await asyncio.open_connection(sock=ours, limit=LONGEST_REPLY)
            if not (pid := await asyncio.wait_for(reader.readline(), START_SECONDS)):
                raise ConnectionError
        except BaseException as failure:
            self._places.release()
            if isinstance(failure, OSError):
                raise MctsDpoError(f"the tools' process did not start. The end of {host.log}:\n{host.tail()}") from None
            raise
        return Process(self, int(pid), reader, writer, self._places.release)

    def _stop_host(self) -> None:
        if self._host:
            (child, line), self._host = self._host, None
            line.close()
            child.stop()
            if not child.log.stat().st_size:
                child.log.unlink()

    def close(self) -> None:
        self.sandboxes.shutdown(cancel_futures=True)
        self._stop_host()


class Process:
    def __init__(
        self,
        owner: Processes,
        pid: int,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        on_close: Callable[[], None],
    ) -> None:
        self._owner, self._pid, self._reader, self._writer = owner, pid, reader, writer
        self._on_close: Callable[[], None] | None = on_close
        self._is_working = False

    async def _request(self, name: str, arguments: tuple[Any, ...], seconds: float) -> Any:
        """Raises `TimeoutError`, or `ConnectionError` if the process has ended."""
        self._is_working = True
        self._writer.write(json.dumps([name, arguments]).encode() + b"\n")
        line = await asyncio.wait_for(self._reader.readline(), seconds)
        self._is_working = False
        if not line:
            raise ConnectionError
        if "error" in (reply := json.loads(line)):
            raise PluginError(reply["error"])
        return reply["result"]

    async def ask(self, name: str, *arguments: Any) -> Any:
        """For all but a tool. A failure here is no doing of the model's, so it stops the stage."""
        seconds = max(START_SECONDS, self._owner.config.seconds)
        try:
            return await self._request(name, arguments, seconds)
        except OSError as failure:
            cause = f"took over {seconds:.0f} s" if isinstance(failure, TimeoutError) else "ended its process"
            what = {"end": "get_reward", "describe": "constructor"}.get(name, name)
            raise MctsDpoError(f"the environment's {what} {cause}; its output is in {self._owner.host.log}") from None

    async def reset(self, row: Mapping[str, Any], seed: int) -> str:
        return str(await self.ask("reset", row, seed))

    async def copy(self) -> str:
        return str(await self.ask("copy"))

    async def restore(self, copy: str) -> None:
        await self.ask("restore", copy)

    async def end(self) -> tuple[float | None, str | None]:
        reward, view = await self.ask("end")
        return reward, view

    async def call(self, name: str, arguments: Mapping[str, Any], place: int = 0) -> Call:
        owner, config = self._owner, self._owner.config

        def failed(failure: Failure, cause: str) -> Call:
            return Call(name, dict(arguments), error(cause), failure)

        try:
            if name == PYTHON and PYTHON in config.tools:
                job = owner.sandboxes.submit(python_tool.run, owner.sandbox, arguments, config.seconds)
                text, length, succeeded = await asyncio.wrap_future(job)
            else:
                text, length, succeeded = await self._request(
                    "call", (name, arguments, place, config.result_chars), config.seconds
                )
        except TimeoutError:
            return failed("timeout", f"The tool took over {config.seconds:g} seconds, and was stopped.")
        except ConnectionError:
            return failed("crash", "The tool crashed.")
        text = text[: config.result_chars]
        if not succeeded:
            return failed("exception", text)
        if length > config.result_chars:
            return failed("oversized", f"The result has {length} characters, which is too many. It begins: {text}")
        return Call(name, dict(arguments), text)

    def close(self) -> None:
        """An idle process ends by itself when its socket closes."""
        if self._is_working:
            with suppress(psutil.Error):
                process = psutil.Process(self._pid)
                for each in (*process.children(recursive=True), process):
                    with suppress(psutil.Error):
                        each.kill()
        self._is_working = False
        self._writer.close()
        on_close, self._on_close = self._on_close, None
        if on_close:
            on_close()
