"""The search and its pairs against the research code's, on scripted trees."""

import asyncio
import json
import math
import random
from collections import Counter

import pytest

from mcts_core.config import PairsConfig, SearchConfig
from mcts_core.search.strategies import puct
from mcts_core.search.tree import Node, Tree
from tests.support.learning import select_pairs
from tests.support.needs import ROOT

CASES = json.loads((ROOT / "tests/data/search-golden.json").read_text())["cases"]


def grow(case, seed=0, **changes):
    given, expanded = case["settings"], []
    config = SearchConfig(
        iterations=given["n_iters"],
        first_step_factor=given["first_step_iters"] // given["n_iters"],
        depth=given["depth_limit"],
        exploration=given["c_puct"],
        prior_length_exponent=given["prior_length_exponent"],
        diversity_bonus=given["diversity_bonus"],
        **changes,
    )

    async def expand(tree, node):
        expanded.append((len(tree.commits), node.text))
        specs = {name: case["tree"][name] for name in case["tree"][node.text]["children"]}
        return [
            Node(
                [0] * len(s["token_logprobs"]),
                s["token_logprobs"],
                name,
                "eos" if s["terminal"] else None,
                value=s["value"],
            )
            for name, s in specs.items()
        ]

    tree = Tree("golden", [1], nodes=[Node(text="root")])
    asyncio.run(puct.grow(tree, expand, config, seed))
    return tree, expanded


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_statistics_at_every_commit(case, monkeypatch):
    grandchildren, commit = [], puct.commit

    def noting(tree, node, *rest):
        grandchildren.append([[g.visits for g in tree.children(child)] for child in tree.children(node)])
        return commit(tree, node, *rest)

    monkeypatch.setattr(puct, "commit", noting)
    tree, expanded = grow(case)
    for step, (found, expected) in enumerate(zip(tree.commits, case["expected"]["steps"], strict=True)):
        root = tree.nodes[found.node]
        assert (root.text, root.visits, found.visits) == (expected["root"], expected["root_N"], expected["N"])
        assert [name for when, name in expanded if when == step] == expected["newly_expanded"]
        assert grandchildren[step] == expected["grandchild_N"]
        assert root.children.index(found.child) == expected["chosen_index"]
        floats = [root.v, *found.q, *found.v, *(child.prior for child in tree.children(root))]
        assert floats == pytest.approx(
            [expected["root_V"], *expected["Q"], *expected["V"], *expected["prior"]], abs=1e-9
        )
    assert tree.final.text == case["expected"]["final_node"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_pairs(case):
    pairs, dropped = select_pairs(grow(case)[0], PairsConfig(filter="none", forks="path"), 512, 0)
    found = [
        {
            "prefix": pair.fork.text,
            "chosen": pair.chosen.node.text,
            "rejected": pair.rejected.node.text,
            "chosen_N": pair.chosen.visits,
            "rejected_N": pair.rejected.visits,
            "label_smoothing": pytest.approx(pair.smoothing, abs=1e-9),
        }
        for pair in pairs
    ]
    assert (found, dropped) == (case["expected"]["pairs"], {})


@pytest.mark.parametrize("forks", ["path", "all"])
@pytest.mark.parametrize("margin", [0, 0.5, 9])
def test_every_fork_is_kept_or_counted(forks, margin):
    tree = grow(CASES[2])[0]
    pairs, dropped = select_pairs(tree, PairsConfig(filter="none", forks=forks, min_margin=margin), 512, 0)
    total = len(tree.commits) if forks == "path" else sum(len(node.children) > 1 for node in tree.nodes)
    assert len(pairs) + dropped.total() == total
    assert len(pairs) <= 8 and all(pair.chosen.q - pair.rejected.q >= margin for pair in pairs)


def test_which_sibling_is_rejected():
    tree = grow(CASES[2])[0]

    def rejected(rule, seed=0):
        return select_pairs(tree, PairsConfig(filter="none", forks="path", rejected=rule), 512, seed)[0][
            0
        ].rejected.node.text

    assert {rejected("worst", seed) for seed in range(20)} == {"root.1"}
    assert rejected("second_best") == "root.2"
    assert {rejected("random", seed) for seed in range(20)} == {"root.1", "root.2"}


def test_commit_temperature_gives_a_zero_q_its_share():
    tree = Tree("", [1])
    for q in (0.0, 0.0, 1.0):
        tree.attach(tree.root, Node(q=q))
    config, rng = SearchConfig(commit_temperature=0.5), random.Random(0)
    commits = [puct.commit(tree, tree.root, config, rng) for _ in range(2000)]
    expected = [weight / (2 + math.e**2) for weight in (1, 1, math.e**2)]
    assert commits[0].probabilities == pytest.approx(expected)
    assert Counter(commit.child for commit in commits)[1] / 2000 == pytest.approx(expected[0], abs=0.02)
