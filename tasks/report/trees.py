"""The trees that the report shows: a random sample, so that they look as the run does."""

import json
import math
import random
from collections.abc import Iterator
from typing import Any

from infra.runs.record import RunRecord
from infra.runs.views.answers import Use, examples_of, uses_of
from mcts_core import records
from mcts_core.search.tree import Node, Tree
from tasks.report.content import clipped, spread, within

MOST_ROUNDS, MOST_TREES, MOST_BYTES = 12, 2400, 6 << 20


def sample_of_trees(record: RunRecord) -> dict[str, Any]:
    """As many trees as fit, from evenly spaced rounds, with the counts of all that the run has."""
    searches = {m.round: m.summary["trees"] for m in record.manifests.values() if m.stage == "search"}
    rounds = spread(list(searches), MOST_ROUNDS)
    shown = [
        tree
        for number in rounds
        for tree in within(
            _drawn(record, number, searches[number], MOST_TREES // len(rounds)), MOST_BYTES // len(rounds)
        )
    ]
    return {"shown": shown, "all": sum(searches.values()), "rounds": len(rounds), "all_rounds": len(searches)}


def _drawn(record: RunRecord, number: int, count: int, most: int) -> Iterator[dict[str, Any]]:
    """Up to `most` of a round's `count` trees in a random order, so that any first few are a fair sample."""
    places = random.Random(number).sample(range(count), min(count, most))
    wanted, examples = set(places), examples_of(record, number)
    with record.fetch(record.require(number, "search"), "trees.jsonl").open("rb") as file:
        lines = {place: line for place, line in enumerate(file) if place in wanted}
    for place in places:
        tree = records.load(Tree, lines[place])
        yield _tree(tree, number, uses_of(tree, examples.get(tree.problem)))


def _tree(tree: Tree, number: int, uses: dict[int, Use]) -> dict[str, Any]:
    leaves = tree.leaves()
    return {
        "round": number,
        "source": tree.origin,
        "question": clipped(tree.question),
        "answer": clipped(tree.answer),
        "solved": None if tree.open_rewards else tree.solved,
        "cut_off": any(leaf.is_cut_off for leaf in leaves),
        "is_episode": any(node.observed for node in tree.nodes),
        "nodes": [_node(tree, node, uses.get(node.id)) for node in tree.nodes],
    }


def _node(tree: Tree, node: Node, use: Use | None) -> dict[str, Any]:
    """What the page shows of a node. Whatever it lacks is left out, to save room."""
    has_statistics = node.score is not None or bool(node.rollouts)  # else they only repeat the verdicts
    shown = {
        "text": "" if node.calls else clipped(node.text),
        "told": node.observed and not node.calls,
        "children": node.children,
        "figures": has_statistics and [node.visits, round(node.q, 3), round(node.v, 3), node.score],
        "outcome": _outcome(node),
        "use": use,
        "first": node is tree.first_answer,
        "injected": node.injected,
        "count": node.count > 1 and node.count,
        "parts": node.parts,
        "branch": _branch(tree, node),
        "calls": [
            [call.name, clipped(json.dumps(call.arguments, ensure_ascii=False)), clipped(call.result), call.failure]
            for call in node.calls
        ],
    }
    return {key: value for key, value in shown.items() if value} | (
        {} if node.reward is None else {"reward": node.reward}
    )


def _outcome(node: Node) -> str | None:
    """The word for how a node's answer ended. A reward with no threshold is neither right nor wrong, and has none."""
    if any(each.verdict == "scored" for each in (node, *node.offshoots)):
        return "cut_off" if node.is_cut_off else None
    return node.verdict or (f"{sum(node.rollouts)}/{len(node.rollouts)} rollouts right" if node.rollouts else None)


def _branch(tree: Tree, node: Node) -> dict[str, Any] | None:
    """For a node whose first token the search chose: that token, its chance, and the chance of the model's own."""
    if not node.forced:
        return None
    own_choice = tree.children(tree.nodes[node.parent or 0])[0]
    chances = (round(math.exp(each.logprobs[0]), 4) for each in (node, own_choice))
    return {"token": node.forced_text} | dict(zip(("own", "greedy"), chances, strict=True))
