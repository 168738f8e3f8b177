"""Whole runs in a second each, with a scripted engine and learner, and without Prefect.

What they give follows from all that they are asked, and from the weights, which are a digest of all training so far.
"""

import functools
import os
import random
import shutil
import time
from itertools import count

import pytest
import torch

from flows.scheduling import rounds, stages
from infra import models, workbench
from infra.run import Run
from infra.runs import resolving
from infra.runs.record import RunRecord
from infra.runs.writing import fork
from infra.store.folder import FolderStore
from infra.trainer import planning, weights
from infra.trainer.job import MODEL, MODEL_FILE, STATE, Result
from infra.trainer.learner import Learner
from mcts_core import Config
from mcts_core.engine import Sample, Usage
from mcts_core.learning.examples import ExampleGroup, Pair, Trace
from mcts_core.learning.objectives.batch import Baseline
from mcts_core.learning.schedule import learning_rate
from mcts_core.modelling.scoring import Scores
from mcts_core.seeds import derive_seed, fingerprint
from tasks.evaluate import regrade
from tests.support.learning import row_loss

BASE = ["data.train.count=60", "data.validation_size=4", "data.test_size=2", "search.problems=5", "rounds=1"]
BASE += ["warm_start.problems=4", "tracking.enabled=false", "tiny={layers: 1, heads: 1, head_width: 4}"]
METHODS = {
    "puct": ["search.iterations=1", "search.first_step_factor=2"],
    "repair": [
        "search.strategy=repair",
        "search.judge.kind=outcome",
        "train.objective=tree",
        "train.learning_rate=null",
    ],
    "sample": [
        "search.strategy=sample",
        "search.judge.kind=self",
        "train.objective=grpo",
        "train.promotion=best_if_worse",
    ],
    "solutions": ["train.objective=sft", "train.sft_source=solutions"],
}


class ScriptedModel:
    def __init__(self, placement, worker):
        config = placement.config.engine
        self.usage, self.kind = Usage(), (config.precision, config.cpu_precision, config.kind, config.arguments)

    async def load_weights(self, folder, probe=None, adapter=None):
        self.weights, self.tokenizer = models.weights_fingerprint(folder), models.load_tokenizer(folder)

    def _rng(self, *asked):
        return random.Random(derive_seed(self.weights, str(self.kind), str(asked)))

    def _encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    async def sample(self, prefix, draws, *, affinity=""):
        question, _, begun = self.tokenizer.decode(prefix).rpartition(" ")[2].removeprefix("<s>").partition("\n")
        total = sum(map(int, question.replace("-", "+-").split("+"))) if question[:1].isdigit() else 0
        samples = []
        for draw in draws:
            rng = self._rng(prefix, draw)
            rest = f"####{total + rng.choice([0, 0, 1, 2])}"
            tokens = [*self._encode(rest if "\n" in begun else f"x={rng.randrange(99)}\n{rest}"), 1][: draw.max_tokens]
            alternatives = [[(rng.randrange(20, 40), -rng.random()) for _ in range(draw.alternatives)] for _ in tokens]
            samples.append(
                Sample(tokens, [-rng.random() for _ in tokens], "eos" if tokens[-1] == 1 else "length", alternatives)
            )
        return samples

    async def score(self, prefix, tokens, *, affinity=""):
        return [-self._rng(prefix, token).random() for token in tokens]

    score_next = score

    async def release(self): ...

    close = release


def what_training_does(config):
    """Read off the real loss and schedule, and else from the settings that the trainer itself uses."""
    torch.manual_seed(0)
    on_pairs = config.definition.on_pairs or (config.objective == "tree" and config.contrast != "none")
    pairs = [Pair([], [5, 6], [7, 8], 0.2)] if on_pairs else []
    traces = [] if config.definition.on_pairs else [Trace([], [5, 6], weight, 1, [-0.1, -3.0]) for weight in (1, -1)]
    scores, baseline = -torch.rand(4, 2 * len(pairs) + len(traces), 2), torch.rand(3, len(traces), 2)
    mask = torch.ones_like(scores[0], dtype=torch.bool)
    known = Baseline(scores[1] if config.needs_reference else None, *baseline, candidate_scores=scores[1, ..., None])
    own = Scores(scores[0], mask, scores[2], candidate_scores=scores[3, ..., None])
    loss = row_loss([ExampleGroup("", [0], pairs, traces)], own, known, config)["loss"]
    rates = [learning_rate(config.learning_rate or sum(config.movement), config, 0, done, 9) for done in range(9)]
    used = config.model_dump(include={"epochs", "adam_betas", "weight_decay", "max_grad_norm", "keep_optimizer"})
    lora = config.lora.model_dump() if config.lora.rank else None
    return float(loss), rates, used, lora, config.updates or config.batch_size


def what_a_job_asks(job):
    files = [file and fingerprint(file.read_text()) for file in (job.examples, job.ptx_examples)]
    reference = job.is_own_reference, job.reference and models.weights_fingerprint(job.reference)
    ptx = job.ptx_examples and (job.train.ptx_weight, job.train.ptx_batch_size)
    goal = job.goal and (job.goal.accuracy, job.goal.check_every)
    stopping = job.stop_loss, job.stop_window, job.average_updates, job.round_share, goal
    steering = job.seed, job.first_update, job.peak_rate, job.temperature
    return files, reference, ptx, stopping, steering, job.trainer.precision, what_training_does(job.train)


class ScriptedRanks:
    takes_orders = True

    def __init__(self, job):
        self.weights = (job.model / MODEL_FILE).read_bytes().decode("latin-1")
        self.moments = (job.state / "moments").read_text() if job.state else ""

    def watch(self): ...

    def end(self, idle): ...


class ScriptedLearner(Learner):
    """The real learner's choice between living ranks and new ones, with ranks that only keep a digest."""

    jobs, seconds = 0, 0

    def _begin(self, job):
        self._job, self.holds, self._ranks = job, None, self._ranks or ScriptedRanks(job)
        shutil.rmtree(job.output, ignore_errors=True)
        job.output.mkdir(parents=True)
        time.sleep(self.seconds)
        ranks, ScriptedLearner.jobs = self._ranks, ScriptedLearner.jobs + 1
        ranks.weights = fingerprint(ranks.weights, ranks.moments, str(what_a_job_asks(job)))
        ranks.moments = fingerprint(ranks.moments, ranks.weights)
        if job.handover:
            self._write_model(job.handover)

    def _write_model(self, folder):
        shutil.copytree(self._job.model, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(MODEL_FILE))
        (folder / MODEL_FILE).write_text(self._ranks.weights)

    def _follow(self, last, on_event): ...

    def _finish(self, order, answer):
        job = self._job
        assert self._ranks
        if order == "save":
            self._write_model(job.output / MODEL)
            (job.output / STATE).mkdir()
            (job.output / STATE / "moments").write_text(self._ranks.moments)
        movement = random.Random(self._ranks.weights).choice([1e-4, 0.01, 1]) if job.own_samples else None
        return Result([{"loss": 0.0}], None, True, 0, 0.0, movement=movement, peak_rate=job.peak_rate or 1e-4)


class Task:
    def __init__(self, work, *_):
        self.work = work

    def __call__(self, **_):
        self.work()
        return self

    def result(self): ...


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.setattr(workbench, "create_engine", ScriptedModel)
    for module in (workbench, resolving):
        monkeypatch.setattr(module, "Learner", ScriptedLearner)
    for module in (weights, planning):  # the scripted learner makes no adapter
        monkeypatch.setattr(module, "takes_adapters", lambda _: False)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # a fifth of the time
    monkeypatch.setattr(stages, "_task_for", Task)
    monkeypatch.setattr(rounds.BackgroundReports, "add", lambda *_: None)


def advance(out, config, siblings=(), parent=None, number=0):
    config = Config.model_validate(config.model_dump(mode="json"))  # a default of 1 becomes 1.0, as in a changed one
    with Run(str(out), config) as run:
        if parent:
            fork.fork(parent, number, run.writer, functools.partial(regrade, run, parent))
        with run.writer.advancing():
            run.siblings = list(siblings)
            rounds.advance(run)
    return RunRecord(str(out))


def results(record):
    return {name: {file: stored.sha256 for file, stored in m.files.items()} for name, m in record.manifests.items()}


class Killed(BaseException):
    pass


def kill_at(patch, fatal):
    """From the store's change number `fatal` on, it takes no other, as if the process were gone."""
    changes = count()
    for method in ("write", "upload", "delete", "remove"):

        def dying(store, key, *rest, original=getattr(FolderStore, method)):  # noqa: B008
            if not key.startswith(("leases/", "live/")) and next(changes) >= fatal:
                raise Killed
            return original(store, key, *rest)

        patch.setattr(FolderStore, method, dying)
