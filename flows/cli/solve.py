"""`solve`: search one question, and draw the tree."""

import json
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console
from rich.text import Text
from rich.tree import Tree as Drawing

from flows.cli.arguments import Model, Settings, Trust
from infra import models
from infra.machine.progress import printable
from infra.runs.record import find_run
from infra.runs.resolving import resolve_model
from infra.runs.trust import SERVING, config_of
from infra.workbench import Workbench
from mcts_core.errors import UserError
from mcts_core.problems.types import Problem
from mcts_core.search.searcher import Searcher
from mcts_core.search.tree import Node, Tree

SMALL_SEARCH = ["search={strategy: puct, root_breadth: 3, breadth: 2, depth: 3, step_tokens: 48}"]


def draw(tree: Tree) -> Drawing:
    committed = {commit.child for commit in tree.commits}

    def add(branch: Drawing, node: Node) -> Drawing:
        for child in tree.children(node):
            taken = child.id in committed
            figures = f"{'* ' if taken else ''}N={child.visits} Q={child.q:+.2f} V={child.v:+.2f} P={child.prior:.2f} "
            results = "; ".join(f"{call.name} -> {call.result}" for call in child.calls)
            text = printable(results or child.text) or "(end)"
            add(
                branch.add(Text.assemble((figures, "green" if taken else "dim"), (text, "bold" if taken else ""))),
                child,
            )
        return branch

    return add(Drawing(Text(printable(tree.question), "bold")), tree.root)


def _columns(row: str, question: str) -> dict[str, Any]:
    try:
        return {"prompt": [{"role": "user", "content": question}], **json.loads(row)}
    except (ValueError, TypeError):
        raise UserError('--row takes a JSON object, such as {"stock": 3}') from None


async def _search(searcher: Searcher, problem: Problem, seed: int) -> Tree:
    async with searcher.episodes_of(problem, seed) as episodes:
        return await searcher.blind(episodes, seed)


def solve(
    question: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    model: Model,
    row: str = "{}",
    trust: Trust = False,
    settings: Settings,
) -> None:
    """
    Args:
        row: For an environment's `reset`: the other columns, as a JSON object.
    """
    if not question.strip():
        raise UserError("the question is empty")
    changes = settings if find_run(model) else [*SMALL_SEARCH, *settings]
    config = config_of(model, changes, ("search.strategy", "eval.judge.kind", *SERVING), trust)
    folder = resolve_model(model, trust)
    prompter = models.load_prompter(folder, config.prompt)
    asked = Problem(
        "solve", question=question, columns=_columns(row, question), instruction="" if config.keeps_rows else None
    )
    if prompter.room(prompter.prompt(asked.without_labels())) <= 0:
        raise UserError(f"the question is longer than prompt.max_tokens, which is {config.prompt.max_tokens}")
    with Workbench(config) as bench:
        tree = bench.wait(_search(bench.searcher(bench.serve(folder), prompter, config.eval.judge), asked, config.seed))
    Console().print(draw(tree))
    print(f"\n{printable(prompter.text(tree.response(tree.final)))}")
