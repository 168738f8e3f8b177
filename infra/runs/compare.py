"""Comparing two rounds, of one run or of two, problem by problem."""

from dataclasses import asdict
from typing import Any

from infra.runs.record import RunRecord
from mcts_core.config import flatten
from mcts_core.errors import UserError
from mcts_core.evaluation.statistics import paired_difference
from mcts_core.problems.splits import TEST, VALIDATION

Round = tuple[RunRecord, int]


def compare(a: Round, b: Round, name: str | None = None) -> dict[str, Any]:
    evaluations = [record.evaluations(number) for record, number in (a, b)]
    common = sorted(
        evaluations[0].keys() & evaluations[1].keys(), key=lambda n: (not n.startswith(TEST), n != VALIDATION, n)
    )
    if not common or (name and name not in common):
        raise UserError(
            f"the two rounds have {'no evaluation' if not common else f'only {common}'} in common; "
            "add one with `mcts-dpo eval RUN@ROUND --set NAME`"
        )
    name = name or common[0]
    first, second = (
        {p.problem: p.merit for p in record.predictions(number, found[name].stage) if p.merit is not None}
        for (record, number), found in zip((a, b), evaluations, strict=True)
    )
    if not (shared := sorted(first.keys() & second.keys())):
        raise UserError(f"the two {name} sets share no problem; evaluate both rounds with `mcts-dpo eval --set SOURCE`")
    before, after = (flatten(record.header["config"]) for record, _ in (a, b))
    result: dict[str, Any] = {
        "set": name,
        "difference": asdict(paired_difference([first[key] for key in shared], [second[key] for key in shared])),
        "settings": {
            key: [before.get(key), after.get(key)] for key in before | after if before.get(key) != after.get(key)
        },
    }
    for side, (record, number), found in zip("ab", (a, b), evaluations, strict=True):
        spent = sum(record.summary(each, "search").get("sampled_tokens", 0) for each in range(number + 1))
        result[side] = {"run": record.address, "round": number, "eval": found[name].summary, "search_tokens": spent}
    return result
