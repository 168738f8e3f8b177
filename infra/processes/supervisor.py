"""Runs a command, and kills its whole process group as soon as the command or our parent ends.

The parent holds our standard input open, so its death, even by SIGKILL, shows here as end of file. This file runs as
a script and imports nothing of the project.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE_SECONDS = 3


def main() -> None:
    try:
        child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, process_group=0, close_fds=False)
    except OSError as error:
        sys.exit(f"cannot start {sys.argv[1]}: {error.strerror}")

    def signal_all(number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, number)

    def watch_parent() -> None:
        os.read(0, 1)
        signal_all(signal.SIGTERM)
        threading.Event().wait(GRACE_SECONDS)
        signal_all(signal.SIGKILL)

    signal.signal(signal.SIGTERM, lambda *_: signal_all(signal.SIGKILL))
    threading.Thread(target=watch_parent, daemon=True).start()
    code = child.wait()
    signal_all(signal.SIGKILL)
    os._exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main()
