"""Running model-written Python under bubblewrap."""

import functools
import importlib.metadata
import json
import os
import re
import secrets
import selectors
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from mcts_core.config import SandboxConfig
from mcts_core.errors import UserError
from mcts_core.grading.code.running import Execution

PYTHON = Path(sys.executable).resolve()
PACKAGES = "/packages"
_NUMPY = Path(str(importlib.metadata.distribution("numpy").locate_file("numpy")))
# The process limit does not bind root, so under root a program becomes a user that nothing else is.
SPARE_USERS = range(1 << 24, 1 << 30)
_BOOTSTRAP = """
import json, os, resource, site, sys
job = json.loads(os.read(0, int(os.read(0, 12))))  # unbuffered, so that a program can fork before it reads on
if job["user"]:
    os.setgroups([]); os.setgid(job["user"]); os.setuid(job["user"])
for name, limit in job["limits"].items():
    resource.setrlimit(getattr(resource, name), (limit, limit))
os.environ.clear()
os.putenv("OPENBLAS_NUM_THREADS", "1")  # each thread would count against the limits on processes and memory
sys.path.append(job["packages"])
site.setquit()
exec(compile(job["source"], "<program>", "exec"), {"__name__": "__main__"})
"""


@functools.cache
def _interpreter_view() -> list[str]:
    """Mounts for the interpreter, its standard library, NumPy, and the shared libraries that they link to."""
    stdlib = Path(sysconfig.get_path("stdlib", vars={"installed_base": sys.base_prefix}))
    binaries = [PYTHON, *(stdlib / "lib-dynload").glob("*.so"), *_NUMPY.rglob("*.so")]
    linked = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=False).stdout
    paths = {str(PYTHON), str(stdlib), *map(os.path.normpath, re.findall(r"(/\S+) \(0x", linked))}
    paths = {path for path in paths if not Path(path).is_relative_to(_NUMPY.with_suffix(".libs"))}
    folders = sorted({str(parent) for path in paths for parent in Path(path).parents})
    view = [part for folder in folders[1:] for part in ("--perms", "0755", "--dir", folder)]
    view += [part for path in sorted(paths) for part in ("--ro-bind", path, path)]
    view += ["--perms", "0755", "--dir", PACKAGES]
    for folder in (_NUMPY, _NUMPY.with_suffix(".libs")):
        view += ["--ro-bind-try", str(folder), f"{PACKAGES}/{folder.name}"]
    packages = stdlib / "site-packages"
    if packages.is_dir():
        view += ["--tmpfs", str(packages), "--remount-ro", str(packages)]
    return view


class Bubblewrap:
    """No network, no files but the interpreter's and NumPy's, an empty environment, a scratch folder, and limits."""

    def __init__(self, config: SandboxConfig) -> None:
        self.config = config
        self._as_root = os.geteuid() == 0 and not config.unsafe_run_without_sandbox
        self._checked, self._lock = False, threading.Lock()

    def check(self) -> None:
        """Raise `UserError` unless a program can run."""
        with self._lock:
            if self._checked:
                return
            if not self.config.unsafe_run_without_sandbox and not shutil.which("bwrap"):
                cause = "bubblewrap is not installed"
            else:
                said = self._run("print('ready')", "", 60, subprocess.STDOUT).output.strip()
                self._checked, cause = said == "ready", f"bubblewrap does not work here ({said[-200:]})"
            if self._checked:
                return
        raise UserError(
            f"code is graded in a sandbox, and {cause}. Install it (apt-get install bubblewrap) and allow user "
            "namespaces; docs/operations.md says how in a container. Only where no secret or data is in reach, "
            "grading.sandbox.unsafe_run_without_sandbox=true runs code without it"
        )

    def run(self, source: str, stdin: str = "", seconds: float | None = None, with_errors: bool = False) -> Execution:
        self.check()
        errors = subprocess.STDOUT if with_errors else subprocess.DEVNULL
        return self._run(source, stdin, seconds or self.config.seconds, errors)

    def _command(self) -> list[str]:
        python = [str(PYTHON), "-I", "-S", "-B", "-X", "utf8", "-c", _BOOTSTRAP]
        if self.config.unsafe_run_without_sandbox:
            return python
        walls = ["--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts", "--unshare-cgroup-try"]
        walls += ["--die-with-parent", "--new-session", "--clearenv", "--cap-drop", "ALL"]
        walls += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if self._as_root else ["--unshare-user"]
        scratch = ["--perms", "1777", "--size", str(self.config.memory_mb << 20), "--tmpfs", "/tmp", "--chdir", "/tmp"]
        sealed = ["--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/"]
        return [shutil.which("bwrap") or "bwrap", *walls, *scratch, *_interpreter_view(), *sealed, "--", *python]

    def _run(self, source: str, stdin: str, seconds: float, errors: int) -> Execution:
        config = self.config
        limits = {"RLIMIT_AS": config.memory_mb << 20, "RLIMIT_CPU": int(seconds) + 2, "RLIMIT_CORE": 0}
        limits |= {"RLIMIT_FSIZE": config.memory_mb << 20, "RLIMIT_NOFILE": 256}
        if not config.unsafe_run_without_sandbox:  # outside a namespace it would count all of the user's processes
            limits["RLIMIT_NPROC"] = config.processes
        job: dict[str, object] = {"source": source, "limits": limits}
        job["user"] = secrets.choice(SPARE_USERS) if self._as_root else 0
        job["packages"] = str(_NUMPY.parent) if config.unsafe_run_without_sandbox else PACKAGES
        with tempfile.TemporaryFile("w+") as feed, tempfile.TemporaryDirectory() as folder:
            head = json.dumps(job)
            feed.write(f"{len(head):12}{head}{stdin}")
            feed.seek(0)
            with subprocess.Popen(
                self._command(), stdin=feed, stdout=subprocess.PIPE, stderr=errors, cwd=folder, env={}, process_group=0
            ) as process:
                try:
                    return self._follow(process, time.monotonic() + seconds)
                finally:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)

    def _follow(self, process: subprocess.Popen[bytes], deadline: float) -> Execution:
        assert process.stdout is not None
        output = b""
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            while selector.select(deadline - time.monotonic()) and (chunk := os.read(process.stdout.fileno(), 1 << 16)):
                output += chunk
                if len(output) > self.config.output_kb << 10:
                    return Execution("failed", "")
        try:
            code = process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return Execution("timeout", "")
        return Execution("failed" if code else "ok", output.decode(errors="replace"))
