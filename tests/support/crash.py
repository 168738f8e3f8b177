"""Runs the command, and sends itself SIGKILL at a chosen moment: crash.py MOMENT ARGUMENTS..."""

import os
import signal
import sys
from itertools import count

from flows.cli import main
from infra.store.folder import FolderStore

method, fragment, occurrence = sys.argv[1].split(":")
original, calls = getattr(FolderStore, method), count(1)


def fatal(store, key, *rest):
    if fragment in key and next(calls) == int(occurrence):
        os.kill(os.getpid(), signal.SIGKILL)
    return original(store, key, *rest)


setattr(FolderStore, method, fatal)
sys.exit(main(sys.argv[2:]))
