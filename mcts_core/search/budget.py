"""How many problems a budget of tokens pays for."""

from collections.abc import Mapping

from mcts_core.config import Config
from mcts_core.config.search import LeafSettings

CAUTIOUS_ANSWERS = 8  # the least that a problem is allowed, since not every strategy limits its answers
CLOSE_ENOUGH = 0.01  # no further wave is planned once less than this share of the budget is left


def cautious_cost(config: Config) -> int:
    """The tokens that a problem may take before any has been searched: all its answers, each of full length."""
    replies = config.environment.max_turns if config.environment.agent else 1  # an agent's limit is on each reply
    leaves = config.search.narrowed_to(LeafSettings).leaves
    return max(CAUTIOUS_ANSWERS, leaves) * replies * config.prompt.response_tokens


def problems_within(budget: int, first_cost: int, most: int, costs: Mapping[int, int]) -> int:
    """How many problems a round should have searched by the end of its current wave, to spend `budget` tokens.

    A wave is the problems that are planned together. `costs` has the tokens of each finished problem, by its place in
    the round, and `most` is the number of problems that there are. The first wave allows `first_cost` tokens a problem.

    Each wave is sized from the whole waves before it, so the total depends on no timing, shard or restart, and no tree
    has to be cut short or thrown away. The last wave may overshoot a little.
    """
    planned = min(most, max(1, budget // first_cost))
    while planned < most and all(place in costs for place in range(planned)):
        spent = sum(costs[place] for place in range(planned))
        affordable = round((budget - spent) * planned / max(1, spent))
        if affordable < 1 or budget - spent < CLOSE_ENOUGH * budget:
            break
        # An estimate from few problems is trusted only part of the way.
        wave = affordable if 6 * affordable <= planned else min(8 * planned, max(1, int(0.8 * affordable)))
        planned = min(most, planned + wave)
    return planned
