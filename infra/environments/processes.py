"""An environment whose every episode is a process, so that a tool which hangs or crashes costs no other episode."""

import asyncio
import json
import logging
import os
import secrets
import shutil
import socket
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from infra.environments import python_tool
from infra.environments.places import Places
from infra.environments.process import START_SECONDS, Process
from infra.environments.trial import ROWS, Findings, Row, Trial
from infra.machine.home import home
from infra.processes.children import Child, allow_many_files, python_module
from infra.sandbox import Bubblewrap
from mcts_core.config import Config
from mcts_core.config.environment import PYTHON
from mcts_core.environment import Toolset
from mcts_core.errors import MctsDpoError, UserError
from mcts_core.plugins.finding import source_file
from mcts_core.seeds import fingerprint

log = logging.getLogger("mcts_dpo")
LONGEST_REPLY = 1 << 28


class Processes:
    def __init__(self, config: Config, sandbox: Bubblewrap) -> None:
        self.config, self._grading, self._sandbox = config.environment, config.grading, sandbox
        self._sandboxes = ThreadPoolExecutor(config.flow.grading_workers, "python")
        own, factory = [tool for tool in self.config.tools if tool != PYTHON], self.config.factory
        files = {
            address: str(source_file(address)) for address in filter(None, [*own, factory]) if source_file(address)
        }
        self._folder = Path(tempfile.mkdtemp(prefix="mcts-dpo-episodes-"))
        self._settings: dict[str, Any] = {"tools": own, "factory": factory, "files": files, "folder": str(self._folder)}
        self._settings["views"] = bool(config.grading.function)
        self._host: tuple[Child, socket.socket] | None = None
        self._toolsets: dict[str, Toolset] = {}
        self._tried: set[str] = set()
        self._imports_anew = False
        self._describing, self._trying = asyncio.Lock(), asyncio.Lock()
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
                self._host = Child(words, log, {"OMP_NUM_THREADS": "1"}, [theirs.fileno()]), ours
        return self._host[0]

    async def toolsets(self) -> dict[str, Toolset]:
        """By the name that a row's `environment` gives, which is empty where there is one for all."""
        async with self._describing:
            if not self._toolsets:
                described = {name: await self._ask_once("describe", name) for name in await self._ask_once("names")}
                if PYTHON in self.config.tools:
                    await asyncio.to_thread(self._sandbox.check)
                self._toolsets = {name: self._completed(Toolset(**toolset)) for name, toolset in described.items()}
        return self._toolsets

    async def _ask_once(self, *request: str) -> Any:
        episode = await self.open()
        try:
            return await episode.ask(*request)
        finally:
            await episode.erase()

    def _completed(self, toolset: Toolset) -> Toolset:
        schemas = [*([python_tool.SCHEMA] if PYTHON in self.config.tools else []), *toolset.schemas]
        names = [schema["function"]["name"] for schema in schemas]
        if len(set(names)) < len(names):
            raise UserError(f"two tools have one name, among {', '.join(names)}")
        # A class that forbids branching knows of effects which whoever writes the config may not.
        branching = "never" if toolset.branching == "never" else self.config.branching or toolset.branching
        by_users_code = bool(toolset.reward_name or self._grading.function)
        toolset = replace(toolset, schemas=schemas, branching=branching, graded_by_us=not by_users_code)
        return replace(toolset, scores_cut_off=by_users_code and self._grading.cut_off == "graded")

    async def _name_for(self, row: Row) -> str:
        toolsets = await self.toolsets()
        if (name := "" if "" in toolsets else str(row.get("environment"))) not in toolsets:
            raise UserError(
                f"a row's `environment` must be one of {', '.join(toolsets)}, and is {row.get('environment')}"
            )
        return name

    async def toolset(self, row: Mapping[str, Any], tried: bool = True) -> Toolset:
        if tried:
            await self.try_out([row])
        return (await self.toolsets())[await self._name_for(row)]

    async def try_out(self, rows: Iterable[Row]) -> None:
        """Try each environment that these rows name and that has not been tried, and act on what is found."""
        by_name = defaultdict[str, list[Row]](list)
        for row in rows:
            by_name[await self._name_for(row)].append(row)
        async with self._trying:
            for name in sorted(by_name.keys() - self._tried):
                if self._settings["tools"] or self.config.factory:
                    self._heed(name, await self._findings(self._toolsets[name], by_name[name]))
                self._tried.add(name)

    async def _findings(self, toolset: Toolset, rows: list[Row]) -> Findings:
        # Rows whose prompts differ are the likeliest to differ in their kind of task.
        varied = list({str(row.get("prompt")): row for row in rows}.values())
        own = [schema for schema in toolset.schemas if schema is not python_tool.SCHEMA]
        trial = Trial(lambda: self._start(lambda: None, is_watched=True), toolset, own)
        await self.places.lock()  # against the trials of other shards
        try:
            return await trial.findings((varied if len(varied) > 1 else rows)[:ROWS], bool(self.config.factory))
        finally:
            self.places.unlock()

    def _heed(self, name: str, found: Findings) -> None:
        self.places.fit(found.episode_bytes)
        what = f"The environment {name or self.config.factory}" if self.config.factory else "The set of tools"
        if found.unrepeatable:
            self._toolsets[name] = replace(self._toolsets[name], branching="never", repeats=False)
            log.warning(
                "%s is not branched, and gets whole episodes, because %s. If its chance is seeded and that does no "
                "harm, set environment.branching=replay; if all its state is in attributes, environment.branching=copy",
                what,
                found.unrepeatable,
            )
        if found.disturbance:
            self.places.make_exclusive()
            log.warning(
                "%s runs one episode at a time, which is slow, because %s. Keep an episode's files under "
                "tempfile.mkdtemp(), which is its own",
                what,
                found.disturbance,
            )
        log.info(
            "%s was tried without a model: it %s, and runs up to %d episodes at once, of about %.0f MB each%s",
            what,
            "does not repeat itself" if found.unrepeatable else "can be repeated",
            self.places.most,
            found.episode_bytes / 1e6,
            ". Each imports your file anew, since that opens a file or a connection, or starts a thread"
            if self._imports_anew
            else "",
        )

    async def open(self) -> Process:
        await self.places.take()
        try:
            return await self._start(self.places.give_back)
        except BaseException:
            self.places.give_back()
            raise

    async def _start(self, on_closed: Callable[[], None], is_watched: bool = False) -> Process:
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
            raise MctsDpoError(f"the tools' process did not start. The end of {host.log}:\n{host.tail()}") from None
        worker = json.loads(greeting)
        self._imports_anew = worker["imports_anew"]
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
