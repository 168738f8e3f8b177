"""`doctor --try`: two tiny rounds of a config, with its own model, engine, adapter and ranks, in a scratch folder."""

import json
import secrets
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from time import monotonic, time

import psutil

from flows.checks.doctor import GIGABYTE, Doctor
from flows.scheduling.table import Stage, perform
from infra.machine.devices import driver_version, gpu_count, hardware, most_gpu_bytes_in_use
from infra.machine.home import home
from infra.processes.children import Command, redact
from infra.run import Run
from mcts_core.config import TINY_MODEL, Config
from mcts_core.config.readers import values_of, with_values
from mcts_core.errors import MctsDpoError

ROUNDS, PROBLEMS, HELD_OUT = 2, 16, 8
POLL_SECONDS = 0.5
LIBRARIES = ("mcts-dpo", "torch", "transformers", "deepspeed", "peft")
LOG_LINES = 80


def _shrunk(config: Config) -> Config:
    """With fewer rounds and problems. All that decides memory and kernels stays. Nothing is published or sent away."""
    changes: dict[str, object] = {"rounds": ROUNDS, "search.problems": PROBLEMS, "search.tokens": None}
    changes |= {"data.validation": [], "data.test": [], "data.guard": [], "data.test_size": 0}
    changes |= {"data.validation_size": HELD_OUT, "eval.every": 1, "flow.patience": None, "train.promotion": "latest"}
    changes |= {"warm_start.problems": min(config.warm_start.problems, PROBLEMS), "warm_start.epochs": 1}
    changes |= {"warm_start.stop_accuracy": None, "flow.search_shards": 1, "tracking.enabled": False}
    return with_values(config, changes | {f"flow.pools.{stage}": None for stage in config.flow.pools.model_dump()})


@contextmanager
def _peak_memory() -> Iterator[list[int]]:
    """A list that then holds the most bytes seen in use: on any one GPU, or with none, by our processes."""
    peak, is_over = [0], threading.Event()

    def in_use() -> int:
        if gpu_count():
            return most_gpu_bytes_in_use()
        total = 0
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total

    def watch() -> None:
        while not is_over.wait(POLL_SECONDS):
            peak[0] = max(peak[0], in_use())

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield peak
    finally:
        is_over.set()
        thread.join()
        peak[0] = max(peak[0], in_use())


class Trial:
    """Runs the stages in this process, with no retries, so that the first failure is the one that is shown."""

    def __init__(self, config: Config, trust: bool = False) -> None:
        self.config, self._trust = _shrunk(config), trust
        self._began = time()
        self._estimates: dict[str, float] = {}

    def findings(self) -> Iterator[tuple[str, str]]:
        """Each stage's name, with what it measured. It raises whatever a stage raises."""
        with (
            tempfile.TemporaryDirectory(prefix="mcts-dpo-try-", dir=self.config.flow.scratch_dir or home()) as folder,
            Run(f"{folder}/run", self.config, trusted=self._trust) as run,
            run.writer.advancing(),
        ):
            if self.config.model != TINY_MODEL:
                self._estimates = Doctor(run).estimates()
            for stage in self._stages(run):
                started = monotonic()
                with _peak_memory() as peak:
                    perform(run, stage)
                yield f"{stage.name} {stage.round}", self._figures(run, stage, monotonic() - started, peak[0])
            if not any(run.record.summary(number, "train")["updates"] for number in range(1, ROUNDS + 1)):
                raise MctsDpoError(
                    f"{ROUNDS * PROBLEMS} problems gave nothing to train on, so training and the handover of weights "
                    "are untried; see `mcts-dpo preview`"
                )

    def _stages(self, run: Run) -> Iterator[Stage]:
        yield from (Stage("prepare"), Stage("train"))
        for number in range(1, ROUNDS + 1):
            names = ["search"] * self.config.searches + ["pairs", "train"]
            yield from (Stage(name, number) for name in names)
        yield Stage("save", ROUNDS)
        if run.record.sets.get("validation") and not self.config.train.definition.makes_judge:
            yield Stage("evaluate", ROUNDS)

    def _figures(self, run: Run, stage: Stage, seconds: float, peak: int) -> str:
        manifest = run.record.get(stage.round, stage.name)
        tokens = manifest and (manifest.summary.get("sampled_tokens") or manifest.summary.get("positions"))
        working = sum(work for _, _, work in manifest.details.get("busy", ())) if manifest else 0
        figures = [f"{seconds:.1f} s"]
        if tokens and working:
            figures.append(f"{tokens / working:,.0f} tokens a second")
        figures.append(f"a peak of {peak / GIGABYTE:.1f} GB")
        estimate = self._estimates.get({"search": "search", "train": "training"}.get(stage.name, ""))
        return ", ".join(figures) + (
            f" against an estimate of {estimate / GIGABYTE:.1f}" if estimate and tokens else ""
        )

    def write_report(self, printed: list[str], error: BaseException | None) -> Path:
        """Write what a bug report needs into one new file in the working folder, with secrets blanked out."""
        logs = (file for file in sorted(home().glob("logs/*.log")) if file.stat().st_mtime >= self._began)
        sections = {
            "Findings": "\n".join(printed),
            "Machine": f"{hardware()}; driver {driver_version()}",
            "Versions": ", ".join(f"{name} {version(name)}" for name in LIBRARIES),
            "Error": "".join(traceback.format_exception(error)) if error else "",
            "Settings": json.dumps(values_of(self.config), ensure_ascii=False, indent=1),
            **{f"The end of {file.name}": Command((), file, {}).tail(LOG_LINES) for file in logs},
        }
        file = Path(f"mcts-dpo-doctor-{secrets.token_hex(3)}.txt")
        text = "\n\n".join(f"## {title}\n{body}" for title, body in sections.items() if body)
        file.write_text(redact(text) + "\n", encoding="utf-8")
        return file
