"""A scripted model that calls tools."""

import json

from flows.recipes.configuring import load_config
from infra.workbench import Workbench
from mcts_core.problems.types import Problem
from tests.support.needs import ROOT
from tests.support.scripted import WeightedEngine

SHOP = ROOT / "tests/support/shop.py"
PROBLEM = Problem(kind="custom", question="Reach the target.", columns={"target": 5}, instruction="")


def call(name, **arguments):
    return f"CALL {name} {json.dumps(arguments)}"


def two_additions(results):
    """The greedy choices give 2, and only the second choice at both turns gives 5."""
    turns = [
        {call("add", amount=1): 0.6, call("add", amount=2): 0.4},
        {call("add", amount=1): 0.7, call("add", amount=3): 0.3},
    ]
    return turns[len(results)] if len(results) < 2 else {"Done.": 1}


def in_turn(*turns):
    return lambda results: {turns[len(results)] if len(results) < len(turns) else "Done.": 1}


class Actor:
    """`policy` gives a turn's possible texts with their weights, from the results so far."""

    def __init__(self, prompter, policy):
        self.prompter, self.policy, self.prefixes = prompter, policy, []

    async def sample(self, prefix, draws, *, affinity=""):
        self.prefixes.append(prefix)
        [newline], begins = self.prompter.encode("\n"), len(self.prompter.begin(self._prompt(prefix)))
        results = []
        for end in (place for place, token in enumerate(prefix) if token == self.prompter.eos):
            begins = end + 1
            while self.prompter.decode(prefix[begins : begins + 7]) == "\nRESULT":
                begins = prefix.index(newline, begins + 1)
            results.append(self.prompter.decode(prefix[end:begins]))
            begins += 1
        return await WeightedEngine(self.prompter, prefix[:begins], self.policy(results)).sample(prefix, draws)

    def _prompt(self, prefix):
        return "".join(self.prompter.decode(prefix).partition("Answer:\n")[:2])


def config_with(*settings, factory="Till"):
    address = factory and (factory if ":" in factory else f"{SHOP}:{factory}")
    given = [f"environment.factory={address}"] if factory else []
    return load_config(
        None,
        [
            "model=tiny",
            "prompt.response_tokens=700",
            "prompt.max_tokens=2000",
            "grading.threshold=1",
            *given,
            *settings,
        ],
    )


def grow(tokenizer_of, policy, *settings, factory="Till", problem=PROBLEM, after_trial=lambda: None):
    config = config_with(*settings, factory=factory)
    prompter = type(tokenizer_of)(tokenizer_of.tokenizer, config.prompt)
    with Workbench(config) as bench:
        bench.wait(bench.environment.try_out([problem.columns]))
        after_trial()
        searcher = bench.searcher(Actor(prompter, policy), prompter, config.search.judge)
        return bench.wait(searcher.for_training(problem, bench.grader, 0))


def calls_to(tree, leaf):
    return [made for step in tree.path(leaf) for made in step.calls]
