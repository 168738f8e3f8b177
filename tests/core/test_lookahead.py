"""Looking ahead changes when a search ends, and never what it finds."""

import asyncio
import random
from contextlib import asynccontextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infra.engines.sglang.replica import Replica
from mcts_core.problems.types import Problem
from tests.support.scripted import WeightedEngine, search

SUM = Problem("sum", "math", "3+4+1", "8")
WORDINGS = [f"{a}{b}{c}" for a in "abcdef" for b in "ijkl" for c in "qrst"]


class Spare(WeightedEngine):
    """Its requests and its spare slots each take a random time."""

    looks_ahead = True

    def __init__(self, prompter, answers, delays):
        super().__init__(prompter, prompter.prompt(SUM.without_labels()), answers)
        self.delays, self.running, self.most_running = delays, 0, 0

    async def _wait(self):
        for _ in range(self.delays()):
            await asyncio.sleep(0)

    @asynccontextmanager
    async def spare_slot(self, affinity):
        await self._wait()
        yield

    async def sample(self, prefix, draws, *, affinity=""):
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await self._wait()
            return await super().sample(prefix, draws)
        finally:
            self.running -= 1


def both_ways(prompter, right_share, seed, delays):
    answers = {f"{words}\n####{n}": weight for words in WORDINGS for n, weight in ((7, 1), (8, right_share)) if weight}
    engines = WeightedEngine(prompter, prompter.prompt(SUM.without_labels()), answers), Spare(prompter, answers, delays)
    return engines, [search(engine, SUM, seed, strategy="repair", long_answer=5) for engine in engines]


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([0, 0.2, 0.9]))
def test_the_tree_is_the_same_whatever_the_timing(prompter, seed, right_share):
    rng = random.Random(seed)
    (_, eager), (in_turn, ahead) = both_ways(prompter, right_share, seed, lambda: rng.randrange(200))
    assert ahead == in_turn and eager.running == 0


@pytest.mark.parametrize("seed", range(3))
def test_a_hard_problems_tries_run_side_by_side_and_none_is_wasted(prompter, seed):
    (plain, eager), _ = both_ways(prompter, 0, seed, lambda: 100)
    assert eager.most_running >= 3 and sorted(eager.written) == sorted(plain.written)


def test_a_replicas_capacity_follows_from_its_memory_and_spare_slots_wait_for_a_light_load():
    sizes = [{"max_total_num_tokens": tokens, "max_running_requests": 900} for tokens in (0, 409_600, 10**7)]
    assert [Replica("", None, info, None).capacity for info in sizes] == [16, 400, 900]

    async def work():
        replica, entered = Replica("", None, {}, 2), []

        async def ahead():
            async with replica.spare_slot():
                entered.append(True)

        async with replica.slot():
            task = asyncio.ensure_future(ahead())
            await asyncio.sleep(0.01)
            assert not entered
        await task
        assert entered

    asyncio.run(work())
