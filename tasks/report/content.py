"""What the report shows, cut to a budget so that its size does not depend on the run's."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from infra.runs.manifest import EXAMPLES
from infra.runs.record import RunRecord
from infra.runs.views.status import round_status
from mcts_core.config import flatten
from mcts_core.evaluation.summary import Prediction
from mcts_core.learning.examples import ExampleGroup, Pair
from mcts_core.problems.splits import VALIDATION
from mcts_core.search.tree import Node, Tree
from tasks.report.maths import rich_text

Item = TypeVar("Item")
MAX_ROUNDS, MAX_POINTS, MAX_FLIPS, TREE_ROUNDS, TREES_A_ROUND = 200, 500, 20, 6, 12
ROUND_BYTES, TREE_BYTES, FLIP_BYTES, SETTING_CHARS = 1 << 20, 5 << 20, 1 << 19, 500
TREES_SEEN = 48  # of a round, among which those to show are picked
_SCORE = ("accuracy", "judge_score", "low", "high", "n")


def _spread(items: Sequence[Item], most: int) -> list[Item]:
    """At most `most` items, evenly spaced, the first and last among them."""
    return list(items) if len(items) <= most else [items[round(i * (len(items) - 1) / (most - 1))] for i in range(most)]


def _within(items: Iterable[Item], budget: int) -> Iterator[Item]:
    for item in items:
        size = len(json.dumps(item).replace("<", "\\u003c"))
        if size <= budget:
            budget -= size
            yield item


def _shown_rounds(record: RunRecord) -> list[int]:
    best = record.best()
    return sorted({*_spread(record.rounds, MAX_ROUNDS), *([] if best is None else [best])})


def overview(record: RunRecord) -> dict[str, Any]:
    return {
        "name": record.name,
        "best": record.best(),
        "rounds": list(_within((_round(record, number) for number in _shown_rounds(record)), ROUND_BYTES)),
        "settings": {key: json.dumps(value)[:SETTING_CHARS] for key, value in flatten(record.shown_config).items()},
    }


def report_content(record: RunRecord) -> dict[str, Any]:
    searched = _spread([m.round for m in record.manifests.values() if m.stage == "search"], TREE_ROUNDS)
    trees = (_within(_trees(record, number), TREE_BYTES // len(searched)) for number in searched)
    return overview(record) | {
        "about": _about(record),
        "curve": _curve(record, _shown_rounds(record)),
        "problems": _problems(record, record.best() or max(record.validation_scores(), default=0)),
        "trees": [tree for part in trees for tree in part],
    }


def _about(record: RunRecord) -> str:
    config, origin = record.config, record.header.get("fork")
    data = (
        ", ".join(source.name or source.source for source in config.data.train + config.train.data)
        or config.data.frozen
    )
    sizes = ", ".join(f"{size:,} {name}" for name, size in record.sets.items())
    method = (
        config.train.objective if config.train.data else f"{config.search.strategy} search, {config.train.objective}"
    )
    parts = (
        config.model,
        method,
        data and f"{data} ({sizes or 'given'})",
        origin and f"forked from {origin['run']}@{origin['round']}",
    )
    return " · ".join(str(part)[:SETTING_CHARS] for part in parts if part)


def _score(summary: dict[str, Any]) -> dict[str, Any]:
    """The figure by which an evaluation counts, with its own interval."""
    unscored = {"unscored": summary.get("verdicts", {}).get("unscored", 0)}
    if "reward" not in summary:
        return {key: summary[key] for key in _SCORE if key in summary} | unscored
    bounds = {key: summary.get(f"reward_{key}", summary["reward"]) for key in ("low", "high")}
    return {"reward": summary["reward"], "n": summary["n"], "parts": summary.get("parts", {})} | bounds | unscored


def _round(record: RunRecord, number: int) -> dict[str, Any]:
    state = round_status(record, number)
    scores = {name: _score(found) for name, found in state["eval"].items()}
    kept = {key: state[key] for key in ("round", "trees", "examples", "warnings", "pace")}
    so_far = [manifest for manifest in record.manifests.values() if manifest.round <= number]
    tokens = sum(manifest.summary["sampled_tokens"] for manifest in so_far if manifest.stage == "search")
    costs = {"tokens": tokens, "elapsed": sum(manifest.seconds for manifest in so_far)}
    return kept | costs | {"eval": scores, "solved": state["search"].get("solved")}


def _curve(record: RunRecord, rounds: list[int]) -> list[dict[str, float]]:
    """Means over runs of updates. The warm start is shown only if nothing has followed it."""
    points = []
    trained = [m for m in (record.require(number, "train") for number in rounds) if m.files]
    for manifest in [m for m in trained if m.round] or trained:
        curve = json.loads(record.fetch(manifest, "curve.json").read_text())
        width = math.ceil(len(curve) * len(trained) / MAX_POINTS)
        for start in range(0, len(curve), width):
            window = curve[start : start + width]
            means = {name: sum(figures.get(name, 0) for figures in window) / len(window) for name in window[0]}
            points.append(means | {"update": manifest.details.get("first_update", 0) + start + 1})
    return points


def _problems(record: RunRecord, number: int) -> dict[str, Any] | None:
    """The validation problems, by how they fared between round 0 and this one."""
    stages = {each: found for each in record.rounds if (found := record.evaluations(each).get(VALIDATION))}
    if not number or not {0, number} <= stages.keys():
        return None
    both = list(zip(*(record.predictions(each, stages[each].stage) for each in (0, number)), strict=True))
    both = [(a, b) for a, b in both if "unscored" not in (a.verdict, b.verdict)]
    ever = {
        p.problem for each, m in stages.items() for p in record.predictions(each, m.stage) if p.verdict == "correct"
    }
    groups = {
        "Newly solved": [(a, b) for a, b in both if b.verdict == "correct" != a.verdict],
        "Newly failed": [(a, b) for a, b in both if a.verdict == "correct" != b.verdict],
        "Never solved": [(a, b) for a, b in both if a.verdict and a.problem not in ever],
    }
    if any(b.reward is not None for _, b in both):
        groups = {
            "Higher reward": [(a, b) for a, b in both if b.earned > a.earned],
            "Lower reward": [(a, b) for a, b in both if b.earned < a.earned],
        }

    def shown(found: list[tuple[Prediction, Prediction]]) -> list[Any]:
        texts = ((a.question, a.answer, a.response.text, b.response.text) for a, b in found[:MAX_FLIPS])
        return list(_within(([*map(rich_text, parts)] for parts in texts), FLIP_BYTES))

    return {
        "round": number,
        "groups": [{"name": name, "count": len(found), "shown": shown(found)} for name, found in groups.items()],
    }


def _trees(record: RunRecord, number: int) -> Iterator[dict[str, Any]]:
    """Those that taught something first. Their pairs are the stored ones, so drawing a report runs no one's rule."""
    made = record.get(number, "pairs")
    groups = islice(record.read(ExampleGroup, made, EXAMPLES), TREES_SEEN) if made else ()
    pairs = {group.problem: group.pairs for group in groups}

    def telling(tree: Tree) -> int:
        return 2 * bool(pairs.get(tree.problem)) + (tree.solved and any(node.forced for node in tree.nodes))

    trees = sorted(islice(record.trees(number), TREES_SEEN), key=telling, reverse=True)
    picked = trees if len(trees) <= TREES_A_ROUND else trees[: TREES_A_ROUND - 3] + trees[-3:]
    return (_tree(tree, number, pairs.get(tree.problem, [])) | {"telling": telling(tree)} for tree in picked)


def _roles(tree: Tree, pairs: list[Pair]) -> dict[int, str]:
    """The node with which each side of a pair begins."""
    return {
        node.id: role
        for pair in pairs
        for role, side in (("chosen", pair.chosen), ("rejected", pair.rejected))
        for node in tree.nodes[1:]
        if node.tokens[: len(side)] == side[: len(node.tokens)] and tree.response(node) == pair.prefix + node.tokens
    }


def _tree(tree: Tree, number: int, pairs: list[Pair]) -> dict[str, Any]:
    roles = _roles(tree, pairs)
    committed = {commit.child for commit in tree.commits}
    nodes = [
        {
            "text": rich_text(node.text.strip("\n")),
            "children": node.children,
            "figures": [node.visits, round(node.q, 3), round(node.v, 3), round(node.prior, 3), node.score],
            "outcome": _outcome(node),
            "role": roles.get(node.id),
            "committed": node.id in committed,
            "injected": node.injected,
            "count": node.count,
            "reward": node.reward,
            "branch": _branch(tree, node),
            "calls": [
                [call.name, json.dumps(call.arguments, ensure_ascii=False), call.result, call.failure]
                for call in node.calls
            ],
        }
        for node in tree.nodes
    ]
    question = {"title": tree.question[:90], "question": rich_text(tree.question), "answer": rich_text(tree.answer)}
    counts = {"pairs": len(pairs), "branches": sum(node.forced for node in tree.nodes)}
    return question | counts | {"round": number, "solved": None if tree.open_rewards else tree.solved, "nodes": nodes}


def _outcome(node: Node) -> str | None:
    """A reward with no threshold is neither right nor wrong, and so has no word beside it."""
    if any(each.verdict == "scored" for each in (node, *node.offshoots)):
        return "cut_off" if node.is_cut_off else None
    return node.verdict or (f"{sum(node.rollouts)}/{len(node.rollouts)} rollouts right" if node.rollouts else None)


def _branch(tree: Tree, node: Node) -> dict[str, Any] | None:
    """Why the search began a branch with this node: how close its first token came to the model's own choice."""
    if not node.forced:
        return None
    greedy = tree.children(tree.nodes[node.parent or 0])[0]
    return {"own": math.exp(node.logprobs[0]), "greedy": math.exp(greedy.logprobs[0]), "promise": node.promise}
