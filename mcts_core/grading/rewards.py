"""Rewards from `grading.function`: each function's score for a group of responses, and their weighted sum."""

import asyncio
import math
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from mcts_core.config.data import JUDGE, GradingConfig
from mcts_core.engine import together
from mcts_core.environment import Ended
from mcts_core.grading.pool import WorkerPool
from mcts_core.grading.rubric import Chat, RubricJudge
from mcts_core.grading.verdict import Grade, Score, Written, verdict_for, verdict_of
from mcts_core.outages import BusyError, wait_out
from mcts_core.problems.types import Problem

SECONDS, CALL_SECONDS = 30, 300  # without `grading.seconds`: for a plain function, and for a call to a service
LATE = Score(failure="the reward took too long")


class Rewarder:
    """Its event loop has a thread of its own, so that callers on any loop, or on none, share one limit on calls."""

    def __init__(self, config: GradingConfig, chat: Chat | None) -> None:
        self.config, self._workers = config, ThreadPoolExecutor(config.processes, "reward")
        self._weights = config.weights or [1.0] * len(config.functions)
        self._names = _names(config.functions)
        self._call_seconds = config.seconds or CALL_SECONDS
        self._judge = RubricJudge(config, chat, self._call_seconds) if JUDGE in config.functions else None
        own = [address for address in config.functions if address != JUDGE]
        self._pool = WorkerPool(own, config)
        self._forms = self._pool.start_one() if own else {}  # a function that cannot be imported is found out now
        self._calls, self._callers = asyncio.Semaphore(config.calls), ThreadPoolExecutor(config.calls, "caller")
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rewards", daemon=True)
        self._thread.start()

    def check(self, problems: Iterable[Problem], has_environments: bool) -> None:
        """Raise `PluginError` if a function has a parameter that one of these problems cannot fill."""
        kinds = {(*problem.columns, bool(problem.answer)): problem for problem in problems}
        for problem in kinds.values() if self._forms else ():
            request = {"check": asdict(problem), "has_environments": has_environments}
            self._workers.submit(self._pool.ask, request, SECONDS).result()

    def submit(self, problem: Problem, group: Sequence[Written]) -> Future[list[Grade]]:
        return asyncio.run_coroutine_threadsafe(self._grade(problem, group), self._loop)

    async def _grade(self, problem: Problem, group: Sequence[Written]) -> list[Grade]:
        scores = await together(self._scores(address, problem, group) for address in self.config.functions)
        return [self._sum(each, response.episode) for response, *each in zip(group, *scores, strict=True)]

    def _sum(self, scores: Sequence[Score], episode: Ended | None) -> Grade:
        """An environment's own reward is one more, with a weight of 1, as in TRL."""
        if failure := next((score.failure for score in scores if score.failure), None):
            return Grade("unscored", cause=failure)
        names, weights = self._names, self._weights
        if episode and episode.reward_name:
            names, weights = [*names, episode.reward_name], [*weights, 1.0]
            scores = [*scores, Score(episode.reward, episode.parts)]
        given = [
            (name, weight, float(score.value))
            for name, weight, score in zip(names, weights, scores, strict=True)
            if score.value is not None
        ]
        if not given:
            return Grade("unscored", cause="no reward applies")
        parts = {name: figure for score in scores for name, figure in score.figures.items()}
        if len(scores) > 1:
            parts |= {name: value for name, _, value in given}
        elif isinstance(scores[0].value, bool) and not self.config.weights:
            return Grade(verdict_of(scores[0].value), None, parts)
        reward = math.fsum(weight * value for _, weight, value in given)
        # Without the last digits, which would make 0.1 + 0.2 a better reward than 0.3.
        reward = float(f"{reward:.15g}") if len(given) > 1 else reward
        return Grade(verdict_for(reward, self.config.threshold), reward, parts)

    async def _scores(self, address: str, problem: Problem, group: Sequence[Written]) -> list[Score]:
        if address == JUDGE:
            return await together(self._ask_judge(problem, response) for response in group)
        form = self._forms[address]
        if form["takes_group"] and (scores := await self._ask(address, problem, group)):
            return scores
        if form["takes_group"] and len(group) == 1:
            return [LATE]
        # A slow response must not cost the others of its group their rewards, or change them.
        singly = await together(self._ask(address, problem, [response]) for response in group)
        quick = [response for response, found in zip(group, singly, strict=True) if found]
        scores = [found[0] for found in singly if found]
        if form["takes_group"] and len(quick) > 1:
            scores = await self._ask(address, problem, quick) or [LATE] * len(quick)
        remaining = iter(scores)
        return [next(remaining) if found else LATE for found in singly]

    async def _ask_judge(self, problem: Problem, response: Written) -> Score:
        assert self._judge is not None
        async with self._calls:
            score = await self._judge.score(problem, response.text)
        return Score(failure="the judge gave no score") if score is None else Score(score)

    async def _ask(self, address: str, problem: Problem, group: Sequence[Written]) -> list[Score] | None:
        """None if the time ran out."""
        config, is_async = self.config, self._forms[address]["is_async"]
        sent = [[*each[:4], each.episode and asdict(each.episode)] for each in group]
        request = {"function": address, "problem": asdict(problem), "group": sent}
        seconds = (self._call_seconds if is_async else config.seconds or SECONDS) * sum(each.copies for each in group)

        async def attempt() -> dict[str, Any] | None:
            reply = None
            if is_async:
                reply = await self._loop.run_in_executor(self._callers, self._pool.ask_shared, request, seconds)
            if not reply or "late" in reply:  # other calls may have held it up, so it gets a process to itself
                reply = await self._loop.run_in_executor(self._workers, self._pool.ask, request, seconds)
            if reply and "busy" in reply:
                raise BusyError(reply["busy"])
            return reply

        async with self._calls:
            reply = await wait_out(attempt, f"grading.function {address}", config.retries, config.retry_seconds)
        return [Score(*score) for score in reply["scores"]] if reply and "scores" in reply else None

    def close(self) -> None:
        async def cancel() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(cancel(), self._loop).result()
        self._pool.close()
        self._callers.shutdown(cancel_futures=True)
        self._workers.shutdown(cancel_futures=True)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def _names(addresses: Sequence[str]) -> list[str]:
    """Each function's own name, with its place in the list where two are alike."""
    names = [address.rpartition(":")[2] for address in addresses]
    return [f"{name}_{place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]
