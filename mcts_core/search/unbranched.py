"""One tree from episodes that share nothing, for an environment that cannot be repeated and so cannot be branched."""

from collections.abc import Sequence
from dataclasses import replace

from mcts_core.engine import shared_length
from mcts_core.search.tree import Node, Tree
from mcts_core.text.prompts import Prompter


def joined(trees: Sequence[Tree], prompter: Prompter) -> Tree:
    """Join trees that each hold one episode into one tree, whose prompt is what all their prompts begin with.

    Where the prompts differ, the rest of each becomes an observed node, which is read and never trained on.
    """
    first = trees[0]
    shared = min(shared_length(first.prompt, tree.prompt) for tree in trees)
    whole = Tree(first.problem, first.prompt[:shared], first.question, first.answer, first.hint)
    for tree in trees:
        whole.sampled_tokens += tree.sampled_tokens
        own = tree.prompt[shared:]
        node = whole.root
        for leaf in tree.leaves():
            opening = [Node(own, [0.0] * len(own), prompter.decode(own), observed=True)] if own else []
            for step in (*opening, *tree.path(leaf)):
                node = whole.attach(node, replace(step, children=[]))
    return whole if whole.leaves() else first
