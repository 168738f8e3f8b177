"""A scripted model that agents talk to, under a real chat template."""

import asyncio
import functools
import logging

import pytest

from flows.recipes.configuring import load_config
from infra.workbench import Workbench
from mcts_core.engine import together
from mcts_core.problems.types import Problem
from mcts_core.text.prompts import Prompter
from tests.support.needs import ROOT
from tests.support.scripted import WeightedEngine
from tests.support.templates import tokenizer_with

AGENTS = ROOT / "tests/support/agents.py"
STRAY = "~"  # in a script, it stands for a byte that is no text, and so would not survive being encoded again


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mcts_dpo"), "propagate", True)
    caplog.set_level(logging.INFO, "mcts_dpo")
    return caplog


class Talker:
    """`policy` gives a turn's possible texts with their weights, from the text that the model has in sight."""

    def __init__(self, prompter, policy, seconds=0):
        self.prompter, self.policy, self.seconds = prompter, policy, seconds
        self.contexts = set()
        """The ids after which it has chosen a token."""
        self.turns = 0

    async def sample(self, prefix, draws, *, affinity=""):
        await asyncio.sleep(self.seconds)
        opening = self.prompter.encode("<|im_start|>assistant\n")
        begins = max(end for end in range(len(prefix) + 1) if prefix[end - len(opening) : end] == opening)
        engine = WeightedEngine(self.prompter, prefix[:begins], self.policy(self.prompter.decode(prefix[:begins])))
        swap = {self.prompter.encode(STRAY)[0]: self.prompter.encode("é")[0]}
        engine.answers = [([swap.get(token, token) for token in tokens], weight) for tokens, weight in engine.answers]
        samples = await engine.sample(prefix, draws)
        self.contexts |= {
            (*prefix, *sample.tokens[:place]) for sample in samples for place in range(len(sample.tokens))
        }
        self.turns += len(draws)
        return samples


def a_or_b(_):
    return {"a~": 0.6, "b~": 0.4}


def config_for(agent, *settings):
    address = agent if ":" in agent else f"{AGENTS}:{agent}"
    limits = ["prompt.max_tokens=4000", "prompt.response_tokens=200"]
    return load_config(None, ["model=tiny", f"environment.agent={address}", *limits, *settings])


cached_tokenizer = functools.cache(tokenizer_with)


def row(answer="", **columns):
    return Problem(
        kind="math" if answer else "custom", answer=answer, columns=columns or {"n": 0}, situation=str(columns)
    )


def play(agent, *settings, problems=None, policy=a_or_b, template="qwen2_5", seconds=0):
    """The trees of these problems, and the engine that has sampled them."""
    config, problems = config_for(agent, *settings), problems or [row()]
    engine = Talker(Prompter(cached_tokenizer(template), config.prompt), policy, seconds)
    with Workbench(config) as bench:
        bench.wait(bench.environment.try_out([problems[0].row]))
        searcher = bench.searcher(engine, engine.prompter, config.search.judge)
        return bench.wait(together(searcher.for_training(each, bench.grader, 0) for each in problems)), engine
