"""A search strategy: keep the first lines of a wrong answer, and sample the rest again."""

from mcts_core import Expander, Tree


async def retry_from_lines(tree: Tree, expander: Expander, *, tries: int = 2, temperature: float = 1.0) -> None:
    [first] = await expander.finish(tree, tree.root)  # greedy
    tokens = tree.response(first)
    line_ends = [place for place, token in enumerate(tokens[:-1], 1) if "\n" in expander.prompter.piece(token)]
    for length in [*reversed(line_ends), 0]:
        if tree.solved:
            return
        fork = tree.split(first, length, expander.prompter.decode)
        await expander.finish(tree, fork, [temperature] * tries)
