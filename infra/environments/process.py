"""One episode's process, as the search talks to it."""

import asyncio
import json
import os
import shutil
import signal
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infra.environments import python_tool
from infra.sandbox import Bubblewrap
from mcts_core.config.environment import PYTHON, EnvironmentConfig
from mcts_core.environment import Call, Failure
from mcts_core.errors import MctsDpoError, PluginError
from mcts_core.text.tools import error

START_SECONDS = 120  # for imports, and the least for `reset` and `get_reward`
TEARDOWN_SECONDS = 30


@dataclass
class Process:
    config: EnvironmentConfig
    sandbox: Bubblewrap
    sandboxes: Executor
    """The threads that wait for the built-in tool."""
    log: Path
    folder: Path
    """The episode's own, where `tempfile` puts its files."""
    pid: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    on_closed: Callable[[], None]
    secrets: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    """The secret variables of an agent's process, which tells of any that it sets while it works."""
    _is_working: bool = field(default=False, init=False)
    _closing: asyncio.Task[None] | None = field(default=None, init=False)

    async def request(self, name: str, arguments: tuple[Any, ...], seconds: float | None) -> Any:
        """Raises `TimeoutError`, or `ConnectionError` if the process has ended."""
        self._is_working = True
        self.writer.write(json.dumps([name, arguments]).encode() + b"\n")
        line = await asyncio.wait_for(self.reader.readline(), seconds)
        while line.startswith(b'{"secrets"'):
            self.secrets |= json.loads(line)["secrets"]
            line = await asyncio.wait_for(self.reader.readline(), seconds)
        self._is_working = False
        if not line:
            raise ConnectionError
        if "error" in (reply := json.loads(line)):
            raise (MctsDpoError if reply["is_outage"] else PluginError)(reply["error"])
        return reply["result"]

    async def ask(self, name: str, *arguments: Any) -> Any:
        """For all but a tool. A failure here is no doing of the model's, so the whole stage is tried again."""
        seconds = max(START_SECONDS, self.config.seconds)
        try:
            return await self.request(name, arguments, seconds)
        except OSError as failure:
            cause = f"took over {seconds:.0f} s" if isinstance(failure, TimeoutError) else "ended its process"
            what = {"end": "get_reward", "describe": "constructor", "names": "import", "secrets": "import"}.get(
                name, name
            )
            raise MctsDpoError(f"the environment's {what} {cause}; its output is in {self.log}") from None

    async def reset(self, row: Mapping[str, Any], seed: int) -> str:
        return str(await self.ask("reset", row, seed))

    async def copy(self) -> str:
        return str(await self.ask("copy"))

    async def restore(self, copy: str) -> None:
        await self.ask("restore", copy)

    async def end(self) -> tuple[bool | float | None, str | None]:
        reward, view = await self.ask("end")
        return reward, view

    async def call(self, name: str, arguments: Mapping[str, Any], place: int = 0, seconds: float | None = None) -> Call:
        most, seconds = self.config.result_chars, seconds or self.config.seconds

        def failed(failure: Failure, cause: str, returned: str | None = None) -> Call:
            return Call(name, dict(arguments), error(cause), failure, returned)

        try:
            if name == PYTHON and PYTHON in self.config.tools:
                job = self.sandboxes.submit(python_tool.run, self.sandbox, arguments, seconds)
                text, length, succeeded = await asyncio.wrap_future(job)
                failure: Failure | None = None if succeeded else "exception"
                returned = None
            else:
                text, length, failure, returned = await self.request("call", (name, arguments, place, most), seconds)
        except TimeoutError:
            return failed("timeout", f"The tool took over {seconds:g} seconds, and was stopped.")
        except ConnectionError:
            return failed("crash", "The tool crashed.")
        if failure:
            return failed(failure, text[:most])
        if length > most:
            said = f"The result has {length} characters, which is too many. It begins: {text[:most]}"
            return failed("oversized", said, returned)
        return Call(name, dict(arguments), text, returned=returned)

    def close(self) -> asyncio.Task[None]:
        self._closing = self._closing or asyncio.ensure_future(self._tear_down())
        return self._closing

    async def _tear_down(self) -> None:
        """An idle worker tears its environment down when its requests end. A busy or a slow one is killed."""
        try:
            if not self._is_working:
                with suppress(OSError):
                    self.writer.write_eof()
                    await asyncio.wait_for(self.reader.read(), TEARDOWN_SECONDS)
                    return
            with suppress(OSError):
                if not self.reader.at_eof():
                    os.kill(self.pid, signal.SIGKILL)
                await asyncio.wait_for(self.reader.read(), TEARDOWN_SECONDS)
        finally:
            self.writer.close()
            self.on_closed()

    async def erase(self) -> None:
        await asyncio.shield(self.close())
        shutil.rmtree(self.folder, ignore_errors=True)
