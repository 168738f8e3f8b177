"""Searching and training from a script or a notebook, with no run, Prefect or MLflow."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from infra.engines import takes_adapters
from infra.machine.home import home
from infra.runs.record import resolve_model
from infra.searching import OpenSearcher, config_with
from infra.trainer import launch
from infra.trainer.job import ADAPTER, ADAPTER_FILE, CRITIC, MODEL, MODEL_FILE, STATE, Job, Result
from infra.trainer.memory_file import folder_in_memory
from infra.trainer.planning import Start, placed, round_job
from mcts_core import records
from mcts_core.config import Config
from mcts_core.engine import Probe
from mcts_core.errors import UserError
from mcts_core.evaluation.health import SearchTally
from mcts_core.learning.examples import Bundle
from mcts_core.learning.scale import Scale
from mcts_core.learning.schedule import next_peak
from mcts_core.learning.traces import from_trees
from mcts_core.plugins.finding import source_file
from mcts_core.problems.types import Problem
from mcts_core.search.tree import Tree

MOST_UNSAVED = 50  # rounds; if the trainer is lost, it trains on their examples again


class Session(OpenSearcher):
    """A loaded model that searches, and learns from what it has found.

    New weights pass from the trainer to the engine in memory. They are written to disk only now and then, and the
    examples of the rounds since are kept, so that an interrupted `learn` loses no earlier round.
    """

    def __init__(self, config: Config, model: Path) -> None:
        _refuse_what_needs_a_run(config)
        launch.warm_up(config.trainer)
        super().__init__(config, model)
        self._searches = 1  # a run's first round of search has this number
        self._base, self._placement, self._learner = model, self._bench.placement(model), self._bench.learner
        (home() / "sessions").mkdir(parents=True, exist_ok=True)
        self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(dir=home() / "sessions")))
        self._cleanup.callback(self._learner.close)  # before its folder goes
        self._rounds, self._start = 0, Start()
        self._saved: Job | None = None
        self._unsaved: list[Job] = []
        self._probe: Probe | None = None
        self._reward_range: list[float] = []
        self._engine_is_current = True

    def search(self, problems: Iterable[Problem]) -> list[Tree]:
        """One graded tree a problem, in their order, from the latest weights."""
        if not self._engine_is_current:
            self._serve_from_disk()
        return super().search(problems)

    def learn(self, trees: Iterable[Tree]) -> dict[str, float]:
        """Train on the trees for one round, give the engine the new weights, and return the round's figures."""
        trees, tally, number = list(trees), SearchTally(), self._rounds + 1
        for tree in trees:
            if not isinstance(tree, Tree):
                raise UserError(f"{tree!r:.80} is no tree; give `learn` what `search` has returned")
            tally.add(tree)
        rewards = [*self._reward_range, *tally.extremes]
        bundles = [each for each in from_trees(trees, self.config, number, Counter(), Scale.of(rewards)) if each.size]
        figures = _search_figures(trees) | {"examples": sum(bundle.size for bundle in bundles), "updates": 0}
        if bundles:
            figures |= _training_figures(self._train(self._job(number, bundles), number))
        self._rounds = number
        self._reward_range = [min(rewards), max(rewards)] if rewards else []
        return figures

    def save(self, folder: str | Path) -> Path:
        """Write the latest weights as a model that Transformers loads, into a folder that is new or empty."""
        target = Path(folder).absolute()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{target} holds files; save to a new or empty folder")
        self._save_weights()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as draft:  # so that no half-written model is left
            copy = shutil.copytree(self._model_of(self._start.round), Path(draft, MODEL), copy_function=shutil.copyfile)
            copy.replace(target)
        return target

    def _model_of(self, number: int) -> Path:
        """The model that was given, for round 0. For any other, the weights that were last saved."""
        return self._saved.output / MODEL if number and self._saved else self._base

    def _job(self, number: int, bundles: list[Bundle]) -> Job:
        work = self._folder / str(number)
        examples = work / "examples.jsonl"
        records.write_lines(examples, bundles)
        job = round_job(
            self._placement,
            number,
            self._start,
            work=work,
            examples=examples,
            model_of=self._model_of,
            sampling_temperature=self._searcher.temperature,
        )
        objective = self.config.train.objective
        file = source_file(objective) if ":" in objective else None
        return replace(placed(job, self._placement), plugins={objective: [file]} if file else {})

    @property
    def _saves_every_round(self) -> bool:
        """Whether the next round, or the engine, reads the weights from disk."""
        config, train = self.config, self.config.train
        trainer_ends = self._placement.trainer_must_end or not train.keep_optimizer
        return bool(trainer_ends or train.needs_reference or config.engine.urls or train.definition.makes_judge)

    def _train(self, job: Job, number: int) -> Result:
        self._engine_is_current = False
        self._bench.release()
        as_adapter = takes_adapters(self._placement)
        with ExitStack() as stack:
            handover = None
            if not self._saves_every_round:
                file = ADAPTER_FILE if as_adapter else MODEL_FILE
                handover = stack.enter_context(folder_in_memory(self._folder / "handover", file))
            self._learner.learn(replace(job, handover=handover), follows=self._version, unsaved=self._unsaved)
            result = self._learner.measure()
            self._note(job, number, result)
            if handover:
                self._serve(handover, handover)
        if self._saves_every_round or len(self._unsaved) >= MOST_UNSAVED:
            self._save_weights()
        if not self._engine_is_current:
            self._serve_from_disk()
        return result

    @property
    def _version(self) -> str:
        """The name of the latest weights, for the trainer and the engine."""
        return f"round {self._start.round}"

    def _note(self, job: Job, number: int, result: Result) -> None:
        """Make this round's weights the latest."""
        rate = None
        if result.movement is not None and result.peak_rate:
            rate = next_peak(result.peak_rate, result.movement, self.config.train)
        updates = job.first_update + len(result.curve)
        self._start = replace(self._start, round=number, first_update=updates, peak_rate=rate)
        self._unsaved.append(job)
        self._rounds, self._probe, self._learner.holds = number, result.probe, self._version

    def _save_weights(self) -> None:
        """Write the latest weights and optimizer state to the session's folder, in place of all earlier ones."""
        if not self._unsaved:
            return
        *earlier, last = self._unsaved
        if not self._learner.is_holding(self._version):
            self._engine_is_current = False
            self._bench.release()
            self._learner.learn(last, unsaved=earlier)
        self._learner.save()
        self._learner.holds = self._version
        if self._placement.trainer_must_end:
            self._learner.close()

        def if_written(name: str) -> Path | None:
            return last.output / name if (last.output / name).exists() else None

        outdated = [*earlier, self._saved] if self._saved else earlier
        self._saved, self._unsaved = last, []
        self._start = replace(
            self._start, adapter=if_written(ADAPTER), critic=if_written(CRITIC), state=if_written(STATE)
        )
        for job in outdated:
            shutil.rmtree(job.work)

    def _serve_from_disk(self) -> None:
        self._save_weights()
        if self._saved and not self.config.train.definition.makes_judge:  # a judge cannot sample
            self._serve(self._saved.output / MODEL, self._saved.output / ADAPTER)
        else:
            self._bench.serve(self._base)
            self._engine_is_current = True

    def _serve(self, model: Path, adapter: Path) -> None:
        """Give the engine whichever of the two it takes. It must then pass the trainer's probe."""
        if takes_adapters(self._placement):
            self._bench.serve(self._base, self._probe, adapter, self._version)
        else:
            self._bench.serve(model, self._probe, version=self._version)
        self._engine_is_current = True


def _refuse_what_needs_a_run(config: Config) -> None:
    only_in_runs = {
        "train.data": config.train.data,
        "train.ptx_data": config.train.ptx_data,
        "train.tokens": config.train.tokens,
        "train.sft_source": not config.searches,
        "search.sampling": config.search.sampling != "online",
        "trainer.hostfile": config.trainer.hostfile,
    }
    for key, is_set in only_in_runs.items():
        if is_set:
            raise UserError(f"a session learns from its own trees on one machine; {key} needs `mcts-dpo run`")
    if conflict := config.conflict():
        raise UserError(conflict)


def _search_figures(trees: list[Tree]) -> dict[str, float]:
    """`reward` is that of each tree's first answer, since a search takes more tries where it fails."""
    firsts = [leaves[0] for tree in trees if (leaves := tree.leaves())]
    rewards = [leaf.earned for leaf in firsts if leaf.is_scored]
    figures: dict[str, float] = {"reward": fmean(rewards)} if rewards else {}
    if trees and not any(tree.open_rewards for tree in trees):
        figures["solved"] = fmean(tree.solved for tree in trees)
    return figures | {"sampled_tokens": sum(tree.sampled_tokens for tree in trees)}


def _training_figures(result: Result) -> dict[str, float]:
    figures = {
        "updates": len(result.curve),
        "loss": fmean(update["loss"] for update in result.curve),
        "learning_rate": result.peak_rate,
        "movement": result.movement,
        "entropy": result.entropy,
    }
    return {name: figure for name, figure in figures.items() if figure is not None}


def open_session(model: str | Path, *, trust: bool = False, **settings: Any) -> Session:
    """Load a model to search and train with. The arguments are those of `open_searcher`."""
    config = config_with(model, settings, trust, also_uses=("train.objective",))
    return Session(config, resolve_model(str(model)))
