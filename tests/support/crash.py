"""Runs the command, and sends itself SIGKILL at a chosen moment: crash.py MOMENT ARGUMENTS...

A moment is a method, a text that its arguments must hold, and which such call is the fatal one. The method is the
store's, unless it is given with its whole address.
"""

import os
import pkgutil
import signal
import sys
from itertools import count

from flows.cli import main

address, fragment, occurrence = sys.argv[1].split(":")
owner, _, method = address.rpartition(".")
kind = pkgutil.resolve_name(owner or "infra.store.folder.FolderStore")
original, calls = getattr(kind, method), count(1)


def fatal(self, first, *rest, **options):
    if fragment in str(first) and next(calls) == int(occurrence):
        os.kill(os.getpid(), signal.SIGKILL)
    return original(self, first, *rest, **options)


setattr(kind, method, fatal)
sys.exit(main(sys.argv[2:]))
