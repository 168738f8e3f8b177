"""Searching and training from a script or a notebook, with no run, Prefect or MLflow."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

from infra.machine.home import home
from infra.runs.resolving import resolve_model, teacher_for
from infra.searching import OpenSearcher, config_with
from infra.trainer import launch
from infra.trainer.job import MODEL, Job, Result
from infra.trainer.planning import SavedWeights, Training
from mcts_core import records
from mcts_core.config import Config
from mcts_core.errors import UserError
from mcts_core.evaluation.health import SearchTally
from mcts_core.learning.examples import ExampleGroup
from mcts_core.learning.scale import Scale
from mcts_core.learning.schedule import next_peak
from mcts_core.learning.traces import from_trees
from mcts_core.plugins.finding import is_address, source_file
from mcts_core.problems.types import Problem
from mcts_core.search.tree import Tree


class _SessionLog:
    """A session's `TrainingLog`: the model that it was given, and the rounds since it last saved."""

    def __init__(self, model: Path) -> None:
        self._model = model
        self.unsaved: dict[int, Training] = {}

    def base(self) -> Path:
        return self._model

    def training(self, number: int) -> Training:
        return self.unsaved[number]

    def saved(self, number: int) -> SavedWeights | None:
        return None if number else SavedWeights({MODEL: self._model}.get)

    def checkpoint(self, job: Job, number: int) -> Path | None:
        return None

    def shared(self, model: Path) -> Path:
        return model

    def note_difference(self, message: str) -> None:
        raise AssertionError(f"a session records nothing that a round could differ from: {message}")


class Session(OpenSearcher):
    """A loaded model that searches, and learns from what it has found.

    It trains and serves through the same `Workbench` and `Weights` as a run's stages do. So new weights pass to the
    engine in memory, and a trainer that is lost, or an interrupted `learn`, loses no earlier round.
    """

    def __init__(self, config: Config, model: Path) -> None:
        _refuse_what_needs_a_run(config)
        launch.warm_up(config.trainer)
        super().__init__(config, model)
        self._searches = 1  # a run's first round of search has this number
        (home() / "sessions").mkdir(parents=True, exist_ok=True)
        self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(dir=home() / "sessions")))
        self._log = _SessionLog(model)
        self._weights = self._bench.open_weights(self._log, self._bench.placement(model), self._folder / "weights")
        self._cleanup.callback(self._weights.close)
        self._rounds = 0
        self._latest = 0  # the last round that had examples
        self._updates = 0
        self._peak_rate: float | None = None
        self._unsaved_seconds = 0.0
        self._reward_range: list[float] = []

    def search(self, problems: Iterable[Problem]) -> list[Tree]:
        """One graded tree a problem, in their order, from the latest weights."""
        self._serve()
        return super().search(problems)

    def learn(self, trees: Iterable[Tree]) -> dict[str, float]:
        """Train on the trees for one round, give the engine the new weights, and return the round's figures."""
        trees, tally, number = list(trees), SearchTally(), self._rounds + 1
        for tree in trees:
            if not isinstance(tree, Tree):
                raise UserError(f"{tree!r:.80} is no tree; give `learn` what `search` has returned")
            tally.add(tree)
        rewards = [*self._reward_range, *tally.extremes]
        groups = [each for each in from_trees(trees, self.config, number, Counter(), Scale.of(rewards)) if each.size]
        figures = _search_figures(trees) | {"examples": sum(group.size for group in groups), "updates": 0}
        if groups:
            figures |= _training_figures(self._train(number, groups))
        self._rounds = number
        self._reward_range = [min(rewards), max(rewards)] if rewards else []
        if self._unsaved_seconds > 60 * self.config.flow.save_minutes:
            self._save_for_ourselves()
        if groups:
            self._serve()
        return figures

    def save(self, folder: str | Path) -> Path:
        """Write the latest weights as a model that Transformers loads, into a folder that is new or empty."""
        target = Path(folder).absolute()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{target} holds files; save to a new or empty folder")
        self._save_for_ourselves()
        model = self._weights.model(self._latest)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as draft:  # so that no half-written model is left
            shutil.copytree(model, Path(draft, MODEL), copy_function=shutil.copyfile).replace(target)
        return target

    def _serve(self) -> None:
        """Make sure that the engine has the latest weights. A judge cannot sample, so it leaves the first ones."""
        if self._latest and not self.config.train.definition.makes_judge:
            self._bench.serve_round(self._weights, self._latest)
        else:
            self._bench.serve(self._log.base())

    def _train(self, number: int, groups: list[ExampleGroup]) -> Result:
        """Train the round `number`, and make its weights the latest."""
        train = self.config.train
        examples = self._folder / f"examples-{number}.jsonl"
        records.write_lines(examples, groups)
        objective_file = source_file(train.objective) if is_address(train.objective) else None
        training = Training(
            round=number,
            config=self.config,
            start=self._latest,
            examples=examples,
            first_update=self._updates,
            peak_rate=self._peak_rate,
            sampling_temperature=self._searcher.temperature,
            teacher=teacher_for(self._log.base(), train.teacher_model) if train.teacher_model else None,
            plugins={train.objective: [objective_file]} if objective_file else {},
        )
        result = self._weights.train(training)
        self._log.unsaved[number] = training
        self._rounds = self._latest = number
        self._updates += len(result.curve)
        self._unsaved_seconds += result.seconds
        if result.movement is not None and result.peak_rate:
            self._peak_rate = next_peak(result.peak_rate, result.movement, train)
        return result

    def _save_for_ourselves(self) -> None:
        """Write the latest weights to the session's folder, after which no round's examples are needed."""
        self._weights.on_disk(self._latest)
        while self._log.unsaved:
            self._log.unsaved.popitem()[1].examples.unlink()
        self._unsaved_seconds = 0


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
    return Session(config, resolve_model(str(model), trust))
