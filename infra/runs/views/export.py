"""Taking pairs out of a run, in a form that other tools read."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from infra import models
from infra.runs.manifest import EXAMPLES, HELD_OUT
from infra.runs.record import RunRecord
from infra.runs.trust import config_to_read, stored_code
from mcts_core.config import Config
from mcts_core.errors import UserError
from mcts_core.learning.examples import ExampleGroup
from mcts_core.learning.text_pairs import text_pairs, whole_answers
from mcts_core.learning.traces import pairs_from_trees
from mcts_core.search.tree import Tree
from mcts_core.text.prompts import Prompter

log = logging.getLogger("mcts_dpo")
Found = Iterable[tuple[ExampleGroup, Tree | None]]


def rows_of(found: Found, prompter: Prompter, number: int, steps: bool) -> Iterator[dict[str, Any]]:
    """With `steps`, the pairs as they are trained on here. Else each side is a whole answer."""
    left_out = 0
    for group, tree in found:
        kept = group if steps else whole_answers(group, tree, prompter)
        left_out += len(group.pairs) - len(kept.pairs)
        yield from text_pairs([kept], prompter, number)
    if left_out:
        log.warning("Left out %d pairs of steps that lead to no pair of whole answers; --steps keeps them", left_out)


def ranked_anew(trees: Iterable[Tree], config: Config, number: int) -> Found:
    for tree in trees:
        yield from ((group, tree) for group in pairs_from_trees([tree], config, number, Counter()))


def _as_stored(record: RunRecord, number: int) -> Found:
    made = record.require(number, "pairs")
    groups = [group for name in (EXAMPLES, HELD_OUT) for group in record.read(ExampleGroup, made, name)]
    if not record.get(number, "search"):
        return [(group, None) for group in groups]
    by_problem = {group.problem: group for group in groups}
    return ((by_problem[tree.problem], tree) for tree in record.trees(number) if tree.problem in by_problem)


def export_pairs(
    record: RunRecord,
    number: int | None = None,
    overrides: Sequence[str] = (),
    steps: bool = False,
    trust: bool = False,
) -> Iterator[dict[str, Any]]:
    """Read off the stored trees, so that another filter needs no other search. A user's rule is not run again."""
    config = config_to_read(record, overrides, (), trust)
    prompter = models.load_prompter(record.starting_model(), config.prompt)
    made = (manifest.round for manifest in record.manifests.values() if manifest.stage in ("search", "pairs"))
    if not (rounds := sorted({each for each in made if number in (None, each)})):
        where = "yet" if number is None else f"in round {number}"
        raise UserError(f"{record.address} has no trees or pairs {where}")
    as_stored = not trust and not overrides and stored_code(config, overrides, ["pairs.rule"])
    for each in rounds:
        pairs = record.get(each, "pairs")
        if not record.get(each, "search") or (as_stored and pairs and "pairs.rule" in pairs.settings):
            found = _as_stored(record, each)
        else:
            found = ranked_anew(record.trees(each), config_to_read(record, overrides, ["pairs.rule"], trust), each)
        yield from rows_of(found, prompter, each, steps)
