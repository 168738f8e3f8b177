"""One retryable stage a file: read from the run, call the method, commit."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Released modules that have moved. Importing the old address gives the module at the new one.
MOVED = {
    "tasks.compare": "infra.runs.compare",
    "tasks.export": "infra.runs.export",
    "tasks.judge_check": "infra.runs.judge_check",
    "tasks.mirror": "flows.mirror",
    "tasks.preflight": "flows.preflight",
    "tasks.record": "infra.runs.record",
    "tasks.rounds": "infra.runs.rounds",
    "tasks.run": "infra.runs.run",
    "tasks.settings": "infra.runs.settings",
    "tasks.status": "infra.runs.status",
    "tasks.workbench": "infra.workbench",
}


class _OldAddresses:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


sys.meta_path.append(_OldAddresses())
