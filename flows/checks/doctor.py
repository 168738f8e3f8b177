"""Checking a config against the real services, devices and disk. Each check returns what it found, or raises."""

import functools
import math
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from flows.checks.cuda import check_sglangs_cuda
from flows.checks.preflight import preflight
from flows.scheduling.local import configured_api
from infra import models
from infra.data import sources
from infra.engines import uses_sglang
from infra.engines.sglang.server import launch_command
from infra.machine import footprint, processor
from infra.machine.devices import Machine, gpu_count, main_memory_bytes
from infra.machine.home import home
from infra.machine.placement import Placement
from infra.processes.children import answers
from infra.run import Run
from infra.runs.record import find_run
from infra.runs.resolving import resolve_model
from infra.store import check_conditional_writes, open_store
from infra.tracking.client import check_tracking
from infra.trainer.launch import rank_count
from infra.workbench import judge_names
from mcts_core.config import TINY_MODEL, Source
from mcts_core.errors import UserError
from mcts_core.problems.catalogue import Use

# Per parameter and round: the served weights, the checkpoint's copy, float32 master weights and two Adam moments.
BYTES_PER_PARAMETER = 16
GIGABYTE = 1 << 30


def _nearest_folder(place: Path) -> Path:
    return next(folder for folder in (place, *place.absolute().parents) if folder.exists())


def planned_machine(gpu: str, gpus: int) -> Machine:
    if not (size := re.fullmatch(r"(?i)(\d+(?:\.\d+)?) ?(?:gi?b?)?", gpu.strip())) or gpus < 1:
        raise UserError("--gpu takes the memory of one GPU, such as 80GB, and --gpus how many there are")
    memory = int(float(size[1]) * GIGABYTE)
    return Machine([str(index) for index in range(gpus)], memory, memory)


def _config_of(model: str) -> Path:
    """A folder with the model's config. Of a hub's model, no weights are fetched."""
    if find_run(model) or Path(model).expanduser().is_dir():
        return resolve_model(model)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, "config.json")).parent


def _too_little(who_needs: str, parts: list[footprint.Part], needed: float, available: float) -> UserError:
    largest = max((part for part in parts if part.remedy), key=lambda part: part.size)
    return UserError(
        f"{who_needs} about {needed / GIGABYTE:.1f} GB, and there are {available / GIGABYTE:.1f} GB. "
        f"The most goes to {largest.name} ({largest.size / GIGABYTE:.1f} GB): {largest.remedy}"
    )


class Doctor:
    def __init__(self, run: Run, planned: Machine | None = None) -> None:
        """With `planned`, the run is sized for that machine, and nothing of this one is checked."""
        self.run, self.config, self.parameters, self.planned = run, run.config, 0, planned

    def checks(self) -> Iterator[tuple[str, Callable[[], str]]]:
        everything = (
            "settings",
            "store",
            "data",
            "model",
            "disk",
            "devices",
            "sizes",
            "memory",
            "ram",
            "engine",
            "prefect",
            "mlflow",
        )
        for name in ("sizes", "memory", "ram") if self.planned else everything:
            yield name, getattr(self, name)

    def settings(self) -> str:
        preflight(self.run)
        return (
            f"they continue a run with rounds {self.run.record.rounds}"
            if self.run.record.header
            else "valid, for a new run"
        )

    def store(self) -> str:
        """A folder is tried in a passing one beside it, on the same disk, so that nothing is left behind."""
        if local := self.run.record.store.local(""):
            with tempfile.TemporaryDirectory(prefix=".doctor-", dir=_nearest_folder(local)) as passing:
                check_conditional_writes(open_store(passing))
        else:
            check_conditional_writes(self.run.record.store)
        return f"{self.run.record.address} takes conditional writes"

    def data(self) -> str:
        data, kinds = self.config.data, set[str]()
        uses: dict[Use, list[Source]] = {
            "train": data.train,
            "validation": data.validation,
            "test": data.test + data.guard,
        }
        for use, given in uses.items():
            for source in sources.expand(given):
                task = self.run.task(sources.source_name(source))
                first = islice(sources.problems(source, use, reader=task.config.row_reader), 1000)
                own = {problem.kind for problem in first}
                if own & {"code", "program"} and not task.config.keeps_rows:
                    task.bench.sandbox.check()
                kinds |= own
        return f"the sources' first rows read as {', '.join(sorted(kinds))}" if kinds else "no sources to read"

    def model(self) -> str:
        if self.config.model == TINY_MODEL:
            return "built on the spot"
        from safetensors import safe_open

        folder = resolve_model(self.config.model)
        models.load_prompter(folder, self.config.prompt)
        for file in folder.glob("*.safetensors"):
            with safe_open(file, "numpy") as tensors:
                self.parameters += sum(math.prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118
        for name in judge_names(self.config):
            if not models.is_judge(resolve_model(name)):
                raise UserError(f"{name} is not a reward model")
        return f"{self.parameters / 1e6:,.0f}M parameters"

    def disk(self) -> str:
        config, local = self.config, self.run.record.store.local("")
        place = local or Path(config.flow.scratch_dir or home())
        kept = min(config.rounds, (config.flow.keep_models or config.rounds) + 2) if local else 3
        # Adapters are small beside the one merged model that is made from them.
        needed = (
            self.parameters * (min(kept, 1) * 4 if config.train.lora.rank else kept * BYTES_PER_PARAMETER) / GIGABYTE
        )
        free = shutil.disk_usage(_nearest_folder(place)).free / GIGABYTE
        if needed > free:
            raise UserError(
                f"the models need about {needed:.0f} GB, and {place} has {free:.0f} GB; lower flow.keep_models"
            )
        return f"{free:.0f} GB are free" + (f", and the models need about {needed:.1f} GB" if needed else "")

    def devices(self) -> str:
        trainer, gpus = self.config.trainer, gpu_count()
        ranks = rank_count(trainer)
        if self.config.flow.pools.train or trainer.hostfile:
            return "training runs elsewhere; run doctor there too"
        if gpus:
            models.default_device()
        if gpus and ranks > gpus:
            raise UserError(f"trainer.ranks is {ranks}, and this machine has {gpus} GPUs")
        if not gpus and self.parameters > 1e9:
            raise UserError("this machine has no GPU, and a model of this size would take days a round on a CPU")
        return f"{ranks} training rank(s) on {f'{gpus} GPU(s)' if gpus else 'the CPU'}"

    @functools.cached_property
    def placement(self) -> Placement:
        folder = _config_of if self.planned else resolve_model
        judges = [folder(name) for name in judge_names(self.config)]
        return Placement(self.config, self.planned or Machine.here(), folder(self.config.model), judges)

    def sizes(self) -> str:
        if self.config.model == TINY_MODEL:
            return "the least will do"
        placement = self.placement
        if uses_sglang(self.config.engine):
            servers = len(self.config.engine.urls or placement.slots)
            search = f"{servers} SGLang server(s)" + (f" of {placement.split} GPUs" if placement.split > 1 else "")
        else:
            search = f"engine.batch_mb={placement.engine.batch_mb}, engine.cache_mb={placement.engine.cache_mb}"
        rows = placement.trainer.row_tokens or footprint.CPU_ROW_TOKENS
        return f"{search}; {rank_count(placement.trainer)} training rank(s) with trainer.row_tokens={rows}"

    @functools.cached_property
    def _needs(self) -> dict[str, list[footprint.Part]]:
        """What search and training each take on one device."""
        planned, placement = self.planned, self.placement
        config = self.config.model_copy(update={"engine": placement.engine, "trainer": placement.trainer})
        folder, shape, away = placement.model, placement.shape, self._away

        def place(settings: Any, elsewhere: object) -> tuple[str, bool]:
            """A pool, a server or a hostfile is taken to have GPUs."""
            where = "cuda" if elsewhere or placement.machine.gpus else "cpu"
            precision = (settings if elsewhere or planned else processor.with_cpu_precision(settings, folder)).precision
            return where, precision == "bfloat16" or (precision == "auto" and where == "cuda")

        where, half = place(config.trainer, away["training"])
        split = placement.split if uses_sglang(config.engine) else 0
        judge = footprint.Part("the judge", placement.judge_bytes, "take a smaller judge")
        return {
            "search": [*footprint.searching(shape, config, *place(config.engine, away["search"]), split), judge],
            "training": footprint.training(shape, config, where, rank_count(config.trainer), half),
        }

    @property
    def _away(self) -> dict[str, object]:
        """Whether search and training each run on another machine."""
        config, pools = self.config, self.config.flow.pools
        return {"search": pools.search or config.engine.urls, "training": pools.train or config.trainer.hostfile}

    def estimates(self) -> dict[str, float]:
        """The peak bytes of search and of training, on one device."""
        return {stage: footprint.total(parts) for stage, parts in self._needs.items()}

    def memory(self) -> str:
        planned = self.planned
        device = "cuda" if planned or gpu_count() else "cpu"
        if self.config.model == TINY_MODEL:
            return "next to none is needed"
        ranks, available = rank_count(self.placement.trainer), self.placement.machine.total_bytes
        if planned and ranks > len(planned.gpus):
            raise UserError(f"trainer.ranks is {ranks}, and that machine has {len(planned.gpus)} GPUs")
        for stage, parts in self._needs.items():
            needed = footprint.total(parts) * (ranks if stage == "training" and device == "cpu" else 1)
            if needed > available and (planned or not self._away[stage]):
                raise _too_little(f"{stage} needs", parts, needed, available)
        search, training = (size / GIGABYTE for size in self.estimates().values())
        here = f"{available / GIGABYTE:.0f} GB" + (" a GPU" if device == "cuda" else "") + ("" if planned else " here")
        return f"search needs about {search:.1f} GB, and training {training:.1f} GB a rank; there are {here}"

    def ram(self) -> str:
        """The main memory beside the GPUs."""
        if self.config.model == TINY_MODEL or not self.placement.machine.gpus or self._away["training"]:
            return "no more than the above"
        placement, servers = self.placement, len(self.placement.slots) * uses_sglang(self.config.engine)
        ranks, half = rank_count(placement.trainer), placement.trainer.precision != "float32"
        parks = placement.take_turns and not placement.trainer_must_end
        parts = footprint.beside_gpus(placement.shape, self.config, ranks, half, servers, parks)
        needed, available = footprint.total(parts), main_memory_bytes()
        if needed > available and not self.planned:
            raise _too_little("in main memory, the run needs", parts, needed, available)
        here = "" if self.planned else f"; there are {available / GIGABYTE:.0f} GB"
        return f"the run needs about {needed / GIGABYTE:.0f} GB of main memory{here}"

    def engine(self) -> str:
        engine, pools = self.config.engine, self.config.flow.pools
        if not uses_sglang(engine):
            return "embedded"
        if silent := [url for url in engine.urls if not answers(f"{url.rstrip('/')}/ready")]:
            raise UserError(f"SGLang does not answer at {', '.join(silent)}")
        if engine.urls or (pools.search and pools.evaluate):
            return f"SGLang answers at {len(engine.urls)} address(es)" if engine.urls else "SGLang starts on the pools"
        program = launch_command(engine)[0]
        if not shutil.which(program):
            raise UserError(f"{program}, which should start SGLang, is not a program")
        if gpu_count() and not engine.command:
            return f"SGLang starts from {program}, {check_sglangs_cuda(shlex.split(os.environ['SGLANG_PYTHON']))}"
        return f"SGLang starts from {program}"

    def prefect(self) -> str:
        pools = {stage: pool for stage, pool in self.config.flow.pools.model_dump().items() if pool}
        if not (url := configured_api()):
            if pools:
                raise UserError("flow.pools needs a Prefect server; run `mcts-dpo up`, or set PREFECT_API_URL")
            return "a local server will be started"
        from prefect.client.orchestration import get_client
        from prefect.exceptions import ObjectNotFound

        from flows.scheduling.pools import STAGE_FLOW, deployment_name

        with get_client(sync_client=True) as client:
            if client.api_healthcheck():
                raise UserError(f"{url} does not answer")
            for stage, pool in pools.items():
                try:
                    client.read_deployment_by_name(f"{STAGE_FLOW}/{deployment_name(stage, pool)}")
                except ObjectNotFound:
                    raise UserError(f"{stage} is not deployed on {pool}; run `mcts-dpo deploy --pool {pool}`") from None
                if not any(worker.status == "ONLINE" for worker in client.read_workers_for_work_pool(pool)):
                    raise UserError(
                        f"the pool {pool} has no worker; start one with `prefect worker start --pool {pool}`"
                    )
        return f"{url} answers, and every pool has a worker" if pools else f"{url} answers"

    def mlflow(self) -> str:
        if not self.config.tracking.enabled:
            return "switched off"
        return f"{check_tracking(self.config.tracking)} can be reached"
