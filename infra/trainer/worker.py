"""One round on one rank of the trainer. This is the only training loop."""

import asyncio
import gc
import math
import time
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from functools import reduce
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist

from infra import models
from infra.machine import allocator
from infra.trainer import averaging, distributed, policy, validation
from infra.trainer.batches import Batches, Update
from infra.trainer.job import MODEL, STATE, Job, Result
from infra.trainer.monitor import MovementMonitor
from mcts_core import records
from mcts_core.engine import Probe
from mcts_core.errors import FinalError
from mcts_core.evaluation.statistics import proportion
from mcts_core.learning.examples import ExampleGroup
from mcts_core.learning.normaliser import Normaliser
from mcts_core.learning.objectives import ppo
from mcts_core.learning.objectives.batch import Baseline
from mcts_core.learning.row_loss import RowLoss
from mcts_core.learning.schedule import TOO_FAR, learning_rate, next_peak, rounds_peak
from mcts_core.modelling.packing import Completion, completions
from mcts_core.modelling.scoring import FILLER, Scorer, Scores
from mcts_core.moments import Moments

PROBE_TOKENS = 64
BRAKE_AFTER = {2 * 4**n for n in range(10)}  # updates; each look costs a forward pass
TAG = "checkpoint"
TEACHERS_TOKENS = 20  # the likeliest at each position, at which the two models are compared


def _score(model: Any, row: list[ExampleGroup], candidates: torch.Tensor | int = 0, temperature: float = 1) -> Scores:
    scores: Scores = model(completions(row, temperature) or [FILLER], candidates)
    return scores


@dataclass
class Held:
    """What a rank keeps from one round to the next."""

    device: torch.device
    scorer: Any = None
    engine: Any = None
    is_away: bool = False
    """Whether it has left the GPU."""
    average: averaging.Weights = field(default_factory=dict)
    """The moving average of the weights, if the job has one."""


class Trainer:
    """One rank's part in one round of training. Call `learn`, and then `report`, `save` or both."""

    def __init__(self, job: Job, held: Held) -> None:
        self.job, self.held, self.device, self.began = job, held, held.device, time.time()
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.batches = Batches(job, job.examples, self.rank, self.ranks)
        self.loss = RowLoss(job.train)
        self.baselines: dict[tuple[int, int], Baseline] = {}
        self.curve: list[dict[str, float]] = []
        self.best = validation.Best()
        self.positions, self.seconds, self.next_check = 0, 0.0, 0
        self.normaliser: dict[str, Any] | None = None
        self.result: Result | None = None
        self.candidates = TEACHERS_TOKENS if job.train.teacher_model else 0
        self.peak = job.train.learning_rate or rounds_peak(job.peak_rate, models.width(job.model), job.train)

    def learn(self) -> None:
        """Make the round's updates, and hand the new weights over."""
        job = self.job
        scorer, engine = self._prepare()
        probe_tokens = completions(list(self.batches.file.read([0])))[0].stretches()[-1].tokens[-PROBE_TOKENS:]
        before = self._probe(engine, probe_tokens)
        self.monitor = None
        if job.own_samples:
            updates = len(self.batches.order())
            self.monitor = MovementMonitor(self.batches.file, job.seed, job.row_tokens, engine, updates)
        if job.round_share is None:
            self.held.average = {}
        elif not distributed.gather(bool(self.held.average))[0]:  # only the first rank has it
            self._fold_in(engine, 1)
        self._make_updates(scorer, engine)
        if job.round_share is not None:
            self._fold_in(engine, job.round_share)
        self.ended = time.time()
        after = self._probe(engine, probe_tokens)
        if not all(map(math.isfinite, after)):
            raise self._diverged("the weights")
        latest = self._weights(engine)
        state = self.best.weights or latest
        self.trained = policy.Trained(job, scorer, state) if self.rank == 0 else None
        del state, latest
        if self.trained and (job.averages or self.best.weights):
            after = self._probe(Scorer(self.trained.model, packing=False), probe_tokens)
        if self.trained and job.handover:
            self.trained.hand_over(job.handover)
        exact = models.dtype_of(job.trainer.precision) == torch.float32
        self.probe = None if scorer.is_reward_model else Probe(probe_tokens, after, before, exact)
        if job.yields_gpus:
            self._measure()  # while the model is still on its device
            self._leave_the_gpu()
        dist.barrier()
        self._emit(learned=self.probe and asdict(self.probe))

    def report(self) -> None:
        """Write the round's result, and no weights."""
        self._write_result()
        self._emit(measured=True)

    def save(self) -> None:
        """Write the round's result, its weights and its optimizer state."""
        self._write_result()
        if self.job.train.keep_optimizer:
            self._save_state(self.held.engine, self.job.output / STATE)
        if self.trained:
            self.trained.save(self.normaliser)
        self._emit(saved=True)

    def _write_result(self) -> None:
        if self.result is None:
            self._measure()
        if self.rank == 0:
            (self.job.work / "result.json").write_bytes(records.dump(self.result))

    def _leave_the_gpu(self) -> None:
        if self.held.engine and not self.held.is_away:
            distributed.move(self.held.engine, self.device, away=True)
            self.held.is_away = True

    def _measure(self) -> None:
        """Set `result`. This is the round's last work on the device."""
        scorer, engine = self.held.scorer, self.held.engine
        moved, entropy = self.monitor.finish(engine, scorer.head) if self.monitor else (None, None)
        held_out, self.normaliser = self._measure_rewards(engine, scorer) if scorer.is_reward_model else ({}, None)
        result = Result(self.curve, self.probe, scorer.packed, self.positions, self.seconds, held_out, scorer.obstacle)
        result = replace(result, movement=moved, entropy=entropy, peak_rate=self.peak, best_update=self.best.update)
        self.result = replace(result, began=self.began, ended=self.ended)

    def _make_updates(self, scorer: Scorer, engine: Any) -> None:
        """Make the updates that are left after any checkpoint, unless a goal is met sooner."""
        job, monitor = self.job, self.monitor
        if job.checkpoint:
            saved = distributed.restore(engine, job, job.checkpoint, TAG)
            self.curve, self.held.average = saved["curve"], saved.get("average", {})
            self.best = validation.Best(**saved.get("best", {}))
            self.next_check, self.peak = saved.get("next_check", 0), saved.get("peak", self.peak)
        order = self.batches.order()
        while not self._is_done(engine, scorer, len(order)):
            started, positions = time.perf_counter(), scorer.positions_run
            number = order[len(self.curve)]
            rate = learning_rate(self.peak, job.train, job.first_update, len(self.curve), len(order))
            self.curve.append(self._update(engine, number, self.batches.load(number, scorer.packed), rate))
            if monitor and job.train.learning_rate is None and len(self.curve) < len(order):
                self._brake(monitor, engine)
            if job.average_updates > 1 and len(self.curve) % job.average_every == 0:
                self._fold_in(engine, job.average_every / min(len(self.curve), job.average_updates))
            self.seconds += time.perf_counter() - started
            speed = {
                "tokens_per_second": self.ranks * (scorer.positions_run - positions) / (time.perf_counter() - started)
            }
            self._emit(
                done=len(self.curve), total=len(order), loss=self.curve[-1]["loss"], figures=self.curve[-1] | speed
            )
            every = job.trainer.checkpoint_every
            if every and len(self.curve) % every == 0 and len(self.curve) < len(order):
                folder = job.work / f"checkpoint-{len(self.curve)}"
                self._save_state(engine, folder)
                self._emit(checkpoint=str(folder), done=len(self.curve), total=len(order))
        self.positions += scorer.positions_run

    def _prepare(self) -> tuple[Scorer, Any]:
        """Load the model if this rank has none, and score whatever stays fixed through the round.

        Only one model is on the GPU at a time. Returns the model, and the DeepSpeed engine around it.
        """
        job, held = self.job, self.held
        if job.reference:
            if job.trainer.zero < 3:
                self._leave_the_gpu()
            self._score_with_reference()
            gc.collect()
            allocator.return_freed_memory()
        if held.engine is None:
            held.scorer = policy.build_scorer(job, self.device)
            held.engine = distributed.start_engine(job, held.scorer, self.device)
            if job.trainer.zero == 3:
                held.scorer.choose_path()
            if job.state:  # before any scoring, so that the scores are those of a rank that has lived on
                held.average = distributed.restore(held.engine, job, job.state, TAG).get("average", {})
        elif held.is_away:
            distributed.move(held.engine, self.device, away=False)
        scorer, engine = held.scorer, held.engine
        held.is_away, scorer.positions_run = False, 0
        if job.is_own_reference:
            self._note_reference(engine, scorer.packed)
        if job.temperature != 1:
            self._note_tempering(engine, scorer.packed)
        if job.train.definition.head == "critic":
            self._estimate_advantages(engine, scorer.packed)
        return scorer, engine

    def _score_with_reference(self) -> None:
        """Load the reference model, note its scores of all examples, and let it go."""
        scorer = policy.build_scorer(self.job, self.device, self.job.reference)
        with distributed.for_scoring(self.job, scorer, self.device) as model:
            if self.job.trainer.zero == 3:
                scorer.choose_path()
            self._note_reference(model, scorer.packed)
        self.positions = scorer.positions_run

    def _note_reference(self, model: Any, packed: bool) -> None:
        """Keep the model's scores of each row, as the reference that the loss compares with."""
        for baseline, _, scores in self._pass(model, packed, self.job.temperature):
            baseline.reference = scores.scores
            baseline.candidates, baseline.candidate_scores = scores.candidates, scores.candidate_scores

    def _note_tempering(self, model: Any, packed: bool) -> None:
        """Keep what the sampling temperature adds to each token's log-probability, since trees store them at 1."""
        for baseline, _, scores in self._pass(model, packed, self.job.temperature):
            baseline.tempering = scores.scores
        for baseline, _, scores in self._pass(model, packed, 1):
            baseline.tempering -= scores.scores

    @torch.no_grad()
    def _pass(self, model: Any, packed: bool, temperature: float) -> Any:
        """Score all of this rank's rows, without gradients. Yields each row's baseline, the row and its scores."""
        started = time.perf_counter()
        for number in range(len(self.batches)):
            for place, row in enumerate(self.batches.load(number, packed).rows):
                if any(group.size for group in row):
                    yield (
                        self.baselines.setdefault((number, place), Baseline()),
                        row,
                        _score(model, row, self.candidates, temperature),
                    )
                elif self.job.trainer.zero == 3:  # the other ranks need this one's shards
                    _score(model, [], self.candidates)
        self.seconds += time.perf_counter() - started

    def _estimate_advantages(self, model: Any, packed: bool) -> None:
        """Work out PPO's advantages, whitened over all the tokens of the round."""
        mine = Moments()
        for baseline, row, scores in self._pass(model, packed, self.job.temperature):
            ppo.estimate_advantages(row, scores, baseline, self.job.train.narrowed_to(ppo.Settings))
            mine = mine.merged(Moments.of(baseline.advantages[scores.mask[: len(baseline.advantages)]].tolist()))
        moments = reduce(Moments.merged, distributed.gather(mine))
        for baseline in self.baselines.values():
            assert baseline.advantages is not None
            baseline.advantages = (baseline.advantages - moments.mean) / (moments.deviation + 1e-8)

    def _update(self, engine: Any, number: int, batch: Update, rate: float) -> dict[str, float]:
        """Make one optimizer step on a batch, and return the means of the loss's figures."""
        train, sums, gradients = self.job.train, Counter[str](), distributed.Float32Sums(engine, len(batch.rows))
        for place, row in enumerate(batch.rows):
            baseline = self.baselines.get((number, place), Baseline())
            scores = _score(engine, row, self._candidates(row, baseline), self.job.temperature)
            # Every parameter takes part in every backward pass, or ranks would reduce different sets of gradients.
            outputs = (scores.scores, scores.values, scores.candidate_scores)
            loss = 0 * torch.stack([output.sum() for output in outputs if output is not None]).sum()
            if row:
                figures = self.loss(row, scores, baseline, batch.mean_length)
                loss += figures["loss"] / batch.examples + train.ptx_weight * figures["ptx_loss"] / max(1, batch.ptx)
                sums.update({name: float(figure.detach()) for name, figure in figures.items()})
            engine.backward(loss * self.ranks)  # DeepSpeed averages over ranks
            gradients.take()
        gradients.give_back()
        totals = distributed.total(sums)
        ptx_loss = totals.pop("ptx_loss")
        if not math.isfinite(totals["loss"] + ptx_loss):
            raise self._diverged("the loss")
        for group in engine.optimizer.param_groups:
            group["lr"] = rate
        engine.step()
        means = {name: figure / batch.examples for name, figure in totals.items()} | {"learning_rate": rate}
        if (norm := engine.get_global_grad_norm()) is not None and math.isfinite(norm):
            means["gradient_norm"] = float(norm)
        return means | ({"ptx_loss": ptx_loss / batch.ptx} if batch.ptx else {})

    def _candidates(self, row: list[ExampleGroup], baseline: Baseline) -> torch.Tensor | int:
        """The teacher's likeliest tokens at each position of a row, or 0 without a teacher.

        A row that the teacher has not scored gets stand-ins, since every rank must call the same modules.
        """
        if not self.candidates:
            return 0
        items = completions(row) or [FILLER]
        shape = (len(items), max(len(item.scored) for item in items), 1)
        return (
            torch.zeros(shape, dtype=torch.long, device=self.device)
            if baseline.candidates is None
            else baseline.candidates
        )

    def _brake(self, monitor: MovementMonitor, engine: Any) -> None:
        """Lower the rate within a round that has already gone too far."""
        if len(self.curve) in BRAKE_AFTER:
            moved = distributed.gather(monitor.movement(engine))[0]
            if moved > TOO_FAR * max(self.job.train.movement):
                self.peak = next_peak(self.peak, moved, self.job.train)

    def _diverged(self, what: str) -> FinalError:
        return FinalError(
            f"{what} became non-finite at update {len(self.curve) + 1} of the round; nothing of it was kept. "
            "Set trainer.precision=float32 and engine.precision=float32, or lower train.learning_rate "
            "(after round 1, with `mcts-dpo fork`)"
        )

    def _is_done(self, engine: Any, scorer: Scorer, updates: int) -> bool:
        """Whether to stop, since all `updates` are made or a goal is met."""
        goal, is_over = self.job.goal, len(self.curve) >= updates or self._good_enough()
        if goal and goal.accuracy is None:
            return self._is_past_its_best(engine, scorer, is_over) or is_over
        return is_over or self._meets_goal(engine, scorer)

    def _good_enough(self) -> bool:
        """Whether the recent loss is below the job's `stop_loss`."""
        recent = [figures["loss"] for figures in self.curve[-self.job.stop_window :]]
        return len(recent) == self.job.stop_window and sum(recent) / len(recent) < (self.job.stop_loss or -math.inf)

    def _fold_in(self, engine: Any, share: float) -> None:
        averaging.fold_in(self.held.average, engine, share, adapter_only=bool(self.job.train.lora.rank))

    def _weights(self, engine: Any) -> dict[str, torch.Tensor]:
        """The latest weights, or their moving average."""
        if self.job.averages:
            return averaging.as_served(self.held.average, engine)
        return distributed.whole_state(engine, bool(self.job.train.lora.rank))

    def _meets_goal(self, engine: Any, scorer: Scorer) -> bool:
        """Whether the model has reached the job's accuracy. It is measured only when a check is due."""
        goal = self.job.goal
        if not goal or len(self.curve) < (self.next_check or goal.check_every):
            return False
        reached = fmean(map(bool, self._examine(scorer, self._weights(engine))))
        self.next_check = len(self.curve) + validation.updates_to_next_check(goal, reached)
        return self.next_check == len(self.curve)

    def _is_past_its_best(self, engine: Any, scorer: Scorer, is_last: bool) -> bool:
        """Whether validation has stopped improving. It is measured when a check is due, and at the end."""
        assert self.job.goal is not None
        checks, updates_since = divmod(len(self.curve), self.job.goal.check_every)
        # The first average still holds the untrained weights, and could win only by chance.
        if is_last or (checks >= 2 and not updates_since):
            weights = self._weights(engine)
            self.best.note(self._examine(scorer, weights), len(self.curve), weights if self.rank == 0 else {})
        return self.best.is_behind_us

    def _examine(self, scorer: Scorer, weights: dict[str, torch.Tensor]) -> validation.Rewards:
        """What the weights earn on the goal's problems. The first rank measures it, and all get it."""
        job, rewards = self.job, validation.Rewards()
        assert job.goal is not None
        if self.rank == 0:
            policy.Trained(job, scorer, weights).save()
            threads = torch.get_num_threads()
            rewards = asyncio.run(validation.examine(job.goal, job.output / MODEL))
            torch.set_num_threads(threads)  # the engine took the other ranks' share
        return list(distributed.gather(rewards)[0])

    @torch.no_grad()
    def _probe(self, model: Any, tokens: list[int]) -> list[float]:
        """The log-probability of each of the tokens after the first."""
        return list(model([Completion(tokens, 1)]).scores[0].tolist())

    @torch.no_grad()
    def _measure_rewards(self, engine: Any, scorer: Scorer) -> tuple[dict[str, float], dict[str, Any]]:
        """Pair accuracy on the held-out pairs, and the statistics of the scores."""
        batches = Batches(self.job, self.job.held_out or self.job.examples, self.rank, self.ranks)
        normaliser, wins = Normaliser(self.job.train.normaliser), []
        for number in range(len(batches)):
            mine = []
            for row in batches.load(number, scorer.packed).rows:
                scores = _score(engine, row).scores[:, 0].tolist()
                mine += list(zip(scores[: len(scores) // 2], scores[len(scores) // 2 :], strict=True)) if row else []
            pairs = [pair for part in distributed.gather(mine) for pair in part]
            normaliser.update([score for pair in pairs for score in pair])
            wins += [1.0 if chosen > rejected else 0.5 * (chosen == rejected) for chosen, rejected in pairs]
        saved = asdict(normaliser) | {"config": normaliser.config.model_dump()}
        return asdict(proportion(wins)) if self.job.held_out else {}, saved

    def _save_state(self, engine: Any, folder: Path) -> None:
        """Write DeepSpeed's checkpoint, with this round's progress and any moving average."""
        progress = {"curve": self.curve, "next_check": self.next_check, "peak": self.peak}
        progress |= {"average": self.held.average, "best": vars(self.best)}
        adapter_only = bool(self.job.train.lora.rank)
        engine.save_checkpoint(str(folder), TAG, progress, save_latest=False, exclude_frozen_parameters=adapter_only)
        dist.barrier()
        (folder / "zero_to_fp32.py").unlink(missing_ok=True)

    def _emit(self, **event: Any) -> None:
        if self.rank == 0:
            self.job.emit(**event)
